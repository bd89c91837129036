"""Writes a whole fleet's past in a few lines. Times are minutes from `start`."""

from fleetview_core.catalog.events import EventKind
from fleetview_core.model.facts import DriverEvent, Gpu, Reading, Snapshot, Topic, stable_id
from fleetview_core.util.times import MINUTE, from_iso, to_iso
from tests.rig.facts import START, pci, xid

H100 = "NVIDIA H100 80GB HBM3"


def card(host, gpu):
    return f"GPU-{stable_id(host, gpu)[:8]}-1111-2222-3333-444444444444"


def at(minute, start=START):
    return start + round(minute * MINUTE)


def minute_of(iso, start=START):
    return iso and (from_iso(iso) - start) / MINUTE


def between(first, last):
    return {"since": to_iso(at(first)), "until": to_iso(at(last))}


def period_of(incident):
    return minute_of(incident["opened"]), minute_of(incident["closed"])


def send_host(served, host, until, *, since=0, step=1, gpus=2, fails=(), silent=(), drivers=(), pool=None, **more):
    """A reading every `step` minutes. CUDA fails in the periods `fails`, and nothing is sent in those of `silent`."""
    start, model = more.pop("start", START), more.pop("model", H100)

    def inside(minute, periods):
        return any(first <= minute < last for first, last in periods)

    readings = [
        Reading(card(host, gpu), at(minute, start), {"cuda_available": int(not inside(minute, fails))})
        for minute in range(since, until, step)
        if not inside(minute, silent)
        for gpu in range(gpus)
    ]
    cards = [Gpu(card(host, gpu), model, pci(gpu), gpu, at=start) for gpu in range(gpus if since == 0 else 0)]
    configs = [Snapshot(Topic.CONFIG, "", at(minute, start), {"driver.version": value}) for minute, value in drivers]
    snapshots = configs + more.pop("snapshots", [])
    served.send(host, pool=pool, interval=step * MINUTE, gpus=cards, readings=readings, snapshots=snapshots, **more)


def milestone(minute, kind=EventKind.BOOT):
    return DriverEvent(stable_id(minute, kind), at(minute), at(minute), kind, str(kind), source="agent")


def xid_at(minute, gpu, code, text="Ch 00000008", **more):
    return xid(minute * 60, gpu, code, text, **more)


def running(minute, host, gpu, pid, job, user, name="python"):
    process = {"pid": pid, "name": name, "user": user, "slurm_job": job}
    return Snapshot(Topic.PROCESSES, card(host, gpu), at(minute), {"list": [process]})
