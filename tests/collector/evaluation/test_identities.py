from fleetview_agent.export.telemetry import Encoder
from fleetview_collector.app.collector import Collector
from fleetview_collector.evaluation.detectors.identities import IdentityDetector
from fleetview_collector.ingest.otlp import metrics
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.db.feed import Changes
from fleetview_core.config.settings import PoolSettings, Settings
from fleetview_core.model.facts import Gpu, HostFacts, Reading
from fleetview_core.util.times import MINUTE, now
from tests.rig.facts import gpus, pci, readings
from tests.rig.fleets import at, card, send_host


def test_a_renamed_host_is_not_down_and_each_name_points_to_the_other(served):
    start = now() - 10 * MINUTE
    served.send("old", machine_id="m", gpus=gpus(2), readings=readings([0, 1], 0, 300, start=start))
    served.send("new", machine_id="m", gpus=gpus(2), readings=readings([0, 1], 360, 610, start=start))
    assert (served.incidents(all=True), served.client.status()["headline"]) == ([], "2 of 2 GPUs usable")
    assert "Renamed to new" in served.command("host", "old").output
    assert "earlier history is under old" in served.command("host", "new").output


def test_clones_with_one_machine_id_stay_apart_and_a_dead_one_is_down(served):
    start = now() - 10 * MINUTE
    send_host(served, "a", 11, start=start, machine_id="same")
    send_host(served, "b", 3, start=start, machine_id="same")
    assert [(one["cause"], one["hosts"]) for one in served.incidents()] == [("host-silent", ["b"])]
    assert "also that of 1 other host" in served.command("host", "a").output


def test_two_machines_under_one_name_are_named(served):
    start = now() - MINUTE
    for machine in "xy":
        values = [Reading(card(machine, 0), at(n / 6, start), {"temperature": 50}) for n in range(7)]
        served.send("localhost", machine_id="same", gpus=[Gpu(card(machine, 0), pci=pci(0), at=1)], readings=values)
    served.client.analyze()
    assert served.client.status()["blind_spots"] == {"identity": ["localhost"]}


async def test_a_host_whose_first_readings_are_not_yet_diagnosed_is_not_its_own_successor(tmp_path):
    database = Database(tmp_path)
    collector = Collector(database, Settings(pool={"train": PoolSettings(hosts="gpu1", gpus=2)}))
    await collector.evaluation.diagnose(thorough=True)
    first = Encoder(HostFacts("gpu1"), boot_time=1).metrics(readings([0, 1], 0, 10, start=now()))
    collector.writer.commit(metrics.decode(first, LayoutCache(), now())[0])
    IdentityDetector(store := collector.store).run(database.cursor(), store.snapshot, Changes(0, 0, {}), now())
    assert store.snapshot.audit_log.on_host("gpu1", "forget") == []
    collector.close()
    database.close()
