"""Driver events and operators' actions wait for no other work."""

import asyncio
import contextlib
import threading

import pytest

from fleetview_collector.evaluation import diagnosis
from fleetview_collector.evaluation.detectors.identities import IdentityDetector
from fleetview_collector.store.samples import state_runs
from fleetview_collector.store.state import histories
from fleetview_core.util import times
from fleetview_core.util.times import SECOND
from tests.rig.facts import gpus, readings, xid
from tests.rig.programs import eventually


@contextlib.contextmanager
def held_up(monkeypatch, owner, name, thread):
    """Makes the next call in that thread wait until the block ends. Gives an event that is set when it does."""
    reached, released, original = threading.Event(), threading.Event(), getattr(owner, name)

    def waiting(*arguments):
        found = original(*arguments)
        if threading.current_thread().name.startswith(thread):
            reached.set()
            released.wait()
        return found

    monkeypatch.setattr(owner, name, waiting)
    try:
        yield reached
    finally:
        released.set()


@pytest.mark.parametrize(
    "stuck",
    [(state_runs, "update", "diagnosis"), (IdentityDetector, "run", "identities"), (histories, "load", "replay")],
)
def test_an_xid_and_its_resolution_overtake_work_that_is_stuck(served, monkeypatch, stuck):
    start = times.now() - 20 * SECOND
    served.send("a", gpus=gpus(1), readings=readings(0, 0, 30, start, nvml_error=0))
    served.client.analyze()
    if stuck[2] != "diagnosis":
        served.__exit__()
    with held_up(monkeypatch, *stuck) as reached:
        if stuck[2] != "diagnosis":
            served.restart(replay=True)
        assert reached.wait(30)
        served.send("a", events=[xid(15, 0, 119, start=start)])
        [incident] = eventually(served.client.incidents)
        assert served.command("silence", "a", "--for", "1h", "--maintenance").exit_code == 0
        assert served.command("resolve", incident["id"]).exit_code == 0
        assert (incident["cause"], served.client.incidents()) == ("gsp-timeout", [])
    served.client.analyze()
    assert [(one["id"], one["state"]) for one in served.client.incidents(all=True)] == [(incident["id"], "closed")]


async def test_a_slower_diagnosis_does_not_undo_a_newer_one(fleet, monkeypatch):
    evaluation = fleet.collector.evaluation
    fleet.send("a", [0], 0, 110)
    await fleet.open_incidents()
    fleet.send("a", [0], 110, 120, clock_reasons=4)
    with held_up(monkeypatch, histories, "load", "diagnosis") as reached:
        slower = asyncio.create_task(evaluation.diagnose())
        assert await asyncio.to_thread(reached.wait, 30)
        fleet.send("a", [0], 120, 130, [xid(120, 0, 79)])
        await evaluation._run_urgent()
        assert fleet.shown == {("a", "gpu-lost")}
    await slower
    assert fleet.shown == {("a", "gpu-lost")}


async def test_a_long_history_is_left_to_the_regular_round(fleet, monkeypatch):
    monkeypatch.setattr(diagnosis, "MOST_URGENT_FACTS", 10)
    fleet.send("noisy", [0], 0, 110)
    fleet.send("quiet", [1], 0, 110)
    await fleet.open_incidents()
    fleet.send("noisy", [0], 110, 3000, [xid(at, 0, 13) for at in range(110, 3000, 200)])
    fleet.send("quiet", [1], 110, 3000, [xid(2990, 1, 79)])
    await fleet.collector.evaluation._run_urgent()
    assert fleet.shown == {("quiet", "gpu-lost")}
    assert await fleet.open_incidents() == {("quiet", "gpu-lost"), ("noisy", "application-bug")}
