"""A kind of component that fleetview does not ship goes through a real collector, with no code of its own there."""

import sys
import urllib.request

import duckdb
import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from fleetview_agent.export.telemetry import Encoder
from fleetview_core.catalog.components import KINDS
from fleetview_core.model import wire
from fleetview_core.model.facts import ComponentReading, HostFacts
from fleetview_core.util.times import SECOND, now
from tests.rig.facts import heartbeats, readings, uuid
from tests.rig.fans import FAN
from tests.rig.programs import eventually

pytestmark = pytest.mark.slow

ROWS = "SELECT fan, stopped, speed_rpm, temperature_celsius, serves FROM fans ORDER BY ts, fan"


@pytest.fixture
def site(site, monkeypatch, request):
    monkeypatch.setitem(KINDS, FAN.name, FAN)
    site.command = [sys.executable, "-m", "tests.rig.fans"]
    site.environment["PYTHONPATH"] = str(request.config.rootpath)
    site.start_time = now() - 30 * SECOND
    return site


def send(site, found):
    """Returns what the collector refused."""
    body = Encoder(HostFacts("n1"), boot_time=1).metrics(found)
    headers = {"Authorization": f"Bearer {site.token('agent')}", "Content-Type": wire.PROTOBUF}
    with urllib.request.urlopen(urllib.request.Request(site.url + wire.METRICS_PATH, body, headers)) as answer:
        return ExportMetricsServiceResponse.FromString(answer.read()).partial_success.error_message


def report(site, second, stopped=0):
    """One reading of a host with two GPUs, each cooled by a fan. The second fan may have stopped."""
    start, at = site.start_time, site.start_time + second * SECOND
    fans = [
        ComponentReading(FAN(name), at, {"stopped": off, "speed": 900 * (1 - off), "temperature": 31}, (uuid(gpu),))
        for gpu, (name, off) in enumerate([("front", 0), ("rear", stopped)])
    ]
    own = readings([0, 1], second, second + 1, start) + heartbeats(second, second + 1, start=start)
    assert send(site, [*fans, *own]) == ""


def fan_incidents(site):
    site.client.analyze()
    return site.client.incidents(all=True, cause="fan-stopped")


def test_a_fault_of_a_new_kind_is_an_incident_that_takes_out_the_gpus_it_serves(site):
    site.start_collector()
    for second in (0, 10):
        report(site, second)
    assert fan_incidents(site) == []

    report(site, 20, stopped=1)
    (incident,) = fan_incidents(site)
    assert incident["subjects"] == [{"host": "n1", "kind": "fan", "id": "rear", "gpu": uuid(1), "pci": None}]
    assert (incident["summary"], incident["evidence"]) == ("Fan rear: it has stopped", ["It was at 31 °C"])
    states = "SELECT gpu, state, cause FROM availability WHERE since > (SELECT min(since) FROM availability)"
    assert {"gpu": uuid(1), "state": "unavailable", "cause": "fan-stopped"} in site.client.query(states)
    assert site.client.query("SELECT gpu FROM gpus ORDER BY gpu") == [{"gpu": uuid(0)}, {"gpu": uuid(1)}]
    assert site.client.query("SELECT DISTINCT temperature_celsius AS t FROM samples") == [{"t": 50}]

    site.client.seal()
    site.collector.stop()
    site.start_collector()
    report(site, 30)
    assert [(one["id"], one["state"]) for one in fan_incidents(site)] == [(incident["id"], "closed")]


def test_its_readings_are_stored_once_sealed_archived_rebuilt_and_expired(site, tmp_path):
    archive = ("--archive", f"file://{tmp_path}/archive", "--site", "east")
    site.start_collector(*archive)
    # Repeated, out of order, and in parts, on both sides of a seal.
    for second in (10, 10, 0):
        report(site, second)
    site.client.seal()
    report(site, 0)
    for values in ({"speed": 7}, {"stopped": 0, "speed": 8}):
        send(site, [ComponentReading(FAN("spare"), site.start_time + 20 * SECOND, values)])
    expected = [("front", 0, 900, 31, [uuid(0)]), ("rear", 0, 900, 31, [uuid(1)])] * 2 + [("spare", 0, 7, None, [])]

    def stored():
        return [tuple(row.values()) for row in site.client.query(ROWS)]

    def archived():
        return duckdb.sql(ROWS.replace("FROM fans", f"FROM '{tmp_path}/archive/v1/fans/**/*.parquet'")).fetchall()

    assert stored() == expected
    site.client.archive_sync()
    assert (stored(), archived()) == (expected, expected)
    site.client.archive_sync(afresh=True)
    site.collector.stop()

    assert site.start("collector", "--rebuild", "--data", site.data).process.wait() == 0
    site.start_collector(*archive)
    assert stored() == expected
    site.collector.stop()

    site.environment["FLEETVIEW_RETENTION_SAMPLES"] = "1s"
    site.start_collector(*archive)
    eventually(lambda: site.client.seal() and stored() == [])
    assert archived() == expected


def test_a_collector_that_lacks_the_kind_refuses_its_points_and_keeps_the_rest(site):
    site.command = [sys.executable, "-m", "fleetview"]
    site.start_collector()
    fan = ComponentReading(FAN("rear"), site.start_time, {"speed": 900, "temperature": 31})
    refused = send(site, [fan, *readings(0, 0, 1, site.start_time)])
    assert refused == "unknown metric hw.fan.speed (1); hw.temperature is not of a GPU (1)"
    assert site.client.query("SELECT gpu FROM samples") == [{"gpu": uuid(0)}]
