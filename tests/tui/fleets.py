from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.util.times import HOUR, MINUTE, now
from tests.rig.facts import gpus, readings


def report(served, host, driver="570.86", temperature=50, **facts):
    snapshots = [Snapshot(Topic.CONFIG, "", now() - HOUR, {"driver.version": driver}), *facts.pop("snapshots", [])]
    values = readings([0, 1], 0, 10, start=now(), temperature=temperature)
    served.send(host, interval=MINUTE, gpus=gpus(2), readings=values, snapshots=snapshots, **facts)
