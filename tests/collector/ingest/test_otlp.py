import gzip
import json
import stat

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from fleetview_collector.store.samples import readings as stored_readings
from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.model.facts import Reading
from tests.rig.facts import START, uuid
from tests.rig.otlp import attributes, point, request


def samples(served, columns="power_watts, temperature_celsius"):
    return [tuple(row.values()) for row in served.client.query(f"SELECT {columns} FROM samples ORDER BY ts")]


def test_the_stock_exporter_can_report(served):
    exporter = OTLPMetricExporter(
        f"{served.url}/v1/metrics", headers={"Authorization": f"Bearer {served.token('agent')}"}
    )
    provider = MeterProvider([PeriodicExportingMetricReader(exporter, 3_600_000)], Resource({"host.name": "n1"}))
    meter = provider.get_meter("test")
    for name, value in (("hw.gpu.utilization", 0.87), ("hw.power", 412.5), ("fleetview.cuda.available", 1)):
        meter.create_gauge(name).set(value, {"hw.id": uuid(0), "hw.model": "L4"})
    meter.create_gauge("hw.temperature").set(70, {"hw.id": uuid(0), "hw.sensor_location": "memory"})
    provider.shutdown()
    assert samples(
        served, "utilization_percent, power_watts, cuda_available, temperature_celsius, memory_temperature_celsius"
    ) == [(87, 412.5, 1, None, 70)]
    status = served.client.status()
    assert (status["headline"], status["cuda_not_checked"], served.client.hosts()[0]["model"]) == (
        "1 of 1 GPU usable",
        0,
        "L4",
    )


def test_every_metric_in_the_catalogue_survives_the_wire(served):
    values = {metric.key: number + 1 for number, metric in enumerate(GPU_METRICS)}
    served.send(readings=[Reading(uuid(0), START, values)])
    (row,) = served.client.query("SELECT * EXCLUDE (ts, host, gpu) FROM samples")
    assert row == {metric.column: metric.to_column(values[metric.key]) for metric in GPU_METRICS}


def test_parts_merge_and_resends_change_nothing(served):
    parts = [
        request(point("hw.power", 100, 0.4)),
        request(point("hw.temperature", 50), point("hw.temperature", 51, 10)),
    ]
    for part in parts * 2:
        assert served.post_json("/v1/metrics", part) == (200, {})
    served.restart()
    served.post_json("/v1/metrics", parts[0])
    assert samples(served) == [(100, 50), (None, 51)]


def test_readings_faster_than_the_declared_interval_are_all_kept(served):
    for _ in range(2):
        served.post_json("/v1/metrics", request(*(point("hw.power", 7, seconds) for seconds in range(5))))
    served.post_json("/v1/metrics", request(point("hw.power", 8, 5)))
    assert samples(served, "power_watts") == [(7,)] * 5 + [(8,)]


def test_what_cannot_be_stored_is_refused_by_partial_success(served):
    bad = [
        point("system.cpu.time", 1),
        point("hw.power", 90, **{"hw.type": "cpu"}),
        point("hw.gpu.utilization", 87),
        point("hw.temperature", "NaN"),
        point("hw.energy", 1, 10**9),
        point("hw.gpu.memory.usage", 4000) | {"unit": "MiBy"},
        point("fleetview.gpu.clock.sm", -1),
    ]
    status, answer = served.post_json("/v1/metrics", request(point("hw.power", 100), *bad))
    assert (status, answer["partialSuccess"]["rejectedDataPoints"]) == (200, "7")
    assert "unknown metric system.cpu.time" in answer["partialSuccess"]["errorMessage"]
    assert (
        "host.name"
        in served.post_json("/v1/metrics", request(point("hw.power", 1), host=None))[1]["partialSuccess"][
            "errorMessage"
        ]
    )
    assert samples(served) == [(100, None)]


def test_a_plain_kernel_line_is_an_event(served):
    lines = ["[5.1] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.", "eth0: up"]
    records = [{"timeUnixNano": START * 1000, "traceId": "5b" * 16, "body": {"stringValue": line}} for line in lines]
    document = {
        "resourceLogs": [
            {"resource": {"attributes": attributes({"host.name": "n1"})}, "scopeLogs": [{"logRecords": records}]}
        ]
    }
    for _ in range(2):
        assert served.post_json("/v1/logs", document)[1]["partialSuccess"]["rejectedLogRecords"] == "1"
    assert [(event["code"], event["pci"], event["count"]) for event in served.client.events()] == [
        (79, "0000:3b:00.0", 1)
    ]


def test_bad_requests_get_a_status_in_their_own_type(served):
    for path, body, headers, expected in [
        ("/v1/metrics", b"", {}, 200),
        ("/v1/logs", gzip.compress(b""), {"Content_Encoding": "gzip"}, 200),
        ("/v1/metrics", b"\xff\xff\xff", {}, 400),
        ("/v1/logs", b"not gzip", {"Content_Encoding": "gzip"}, 400),
        ("/v1/metrics", gzip.compress(bytes(65 * 2**20), 1), {"Content_Encoding": "gzip"}, 413),
        ("/v1/metrics", b"", {"Content_Length": str(2**30)}, 413),
        ("/v1/metrics", b"x", {"Content_Encoding": "br"}, 415),
        ("/v1/metrics", b"x", {"Content_Type": "text/plain"}, 415),
        ("/v1/traces", b"", {}, 404),
    ]:
        response = served.request("POST", path, body, **headers)
        assert (response.status, response.getheader("Content-Type")) == (expected, "application/x-protobuf")
        assert bool(Status.FromString(response.body).message) == (expected != 200)
    for body in ("{", "[]", '{"resourceMetrics": 3}', "[" * 100_000):
        response = served.request("POST", "/v1/metrics", body, Content_Type="application/json; charset=utf-8")
        assert (response.status, json.loads(response.body)["code"]) == (400, 3)


def test_each_token_does_only_its_own_job(served):
    routes = [("POST", "/v1/metrics"), ("GET", "/api/v1/status"), ("POST", "/api/v1/analyze"), ("GET", "/healthz")]
    answers = {
        role: [served.request(*route, role=role).status for route in routes]
        for role in ("agent", "viewer", "operator", None)
    }
    assert answers == {
        "agent": [200, 403, 403, 200],
        "viewer": [403, 200, 403, 200],
        "operator": [200] * 4,
        None: [401, 401, 401, 200],
    }
    assert served.request("GET", "/api/v1/status", role=None, Authorization="Bearer wrong").status == 401
    assert {stat.S_IMODE(path.stat().st_mode) for path in (served.data / "tokens").iterdir()} == {0o600}


@pytest.mark.slow
def test_a_failed_commit_is_not_acknowledged_and_can_be_retried(served, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(stored_readings, "write", fail)
        assert served.post_json("/v1/metrics", request(point("hw.power", 100)))[0] == 503
        assert "No space left" in served.client.status()["collector_errors"][0]
    assert served.post_json("/v1/metrics", request(point("hw.power", 100)))[0] == 200
    served.restart()
    assert (samples(served), served.client.status()["collector_errors"]) == ([(100, None)], [])


@pytest.mark.parametrize(("name", "path"), [("metrics", "/v1/metrics"), ("logs", "/v1/logs"), ("events", "/v1/logs")])
def test_the_specifications_own_examples_are_understood(served, corpus, name, path):
    status, answer = served.post_json(path, json.loads((corpus / f"otlp/{name}.json").read_text()))
    assert (status, "host.name" in answer["partialSuccess"]["errorMessage"]) == (200, True)
