import contextlib
import http.server
import json
import re
import threading

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client.parser import text_string_to_metric_families

from fleetview_collector.ingest.dcgm import scraper, targets
from fleetview_collector.ingest.otlp import metrics
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_core.config.settings import ScrapeSettings
from fleetview_core.model.facts import Reading
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import SECOND
from tests.rig.programs import eventually
from tests.rig.served import Served


def scrape(xid=0, host="n1"):
    labels = f'{{gpu="0",UUID="GPU-aaaaaaaa-01",Hostname="{host}",DCGM_FI_DRIVER_VERSION="570.86.15"}}'
    return f"DCGM_FI_DEV_POWER_USAGE{labels} 70.5\nDCGM_FI_DEV_XID_ERRORS{labels} {xid}\n"


@contextlib.contextmanager
def exporters(pages):
    """Serves `pages` by path on loopback; None never answers."""
    over = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            page = pages.get(self.path, 404)
            if page is None:
                over.wait()
                return
            with contextlib.suppress(OSError):
                self.send_response(page if isinstance(page, int) else 200)
                self.end_headers()
                self.wfile.write(str(page).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield [f"http://127.0.0.1:{server.server_port}{path}" for path in pages]
        finally:
            over.set()
            server.shutdown()


def relayed(text, at, **resource):
    """In the shape of the OpenTelemetry Collector's Prometheus receiver."""
    request = ExportMetricsServiceRequest()
    message = request.resource_metrics.add()
    for key, value in {"service.instance.id": "10.0.0.7:9400", **resource}.items():
        message.resource.attributes.add(key=key).value.string_value = value
    scope = message.scope_metrics.add()
    for family in text_string_to_metric_families(f"{text}\nup 1\nscrape_duration_seconds 0.01\n"):
        for sample in family.samples:
            metric = scope.metrics.add(name=sample.name)
            data = metric.sum if family.type == "counter" else metric.gauge
            point = data.data_points.add(time_unix_nano=at * 1000, as_double=sample.value)
            for key, value in sample.labels.items():
                point.attributes.add(key=key).value.string_value = value
    return request


def count(served, where="true"):
    return len(served.client.query(f"SELECT 1 FROM samples WHERE {where}"))


def wait_for_scrapes(served, host="n1"):
    since = times.to_iso(times.now())
    eventually(lambda: count(served, f"host = '{host}' AND ts > '{since}'"))


@pytest.mark.slow
def test_a_changed_xid_opens_one_incident_and_a_restart_adds_none(tmp_path):
    pages = {"/metrics": scrape(13)}
    with exporters(pages) as urls, Served(tmp_path / "data", scrape=ScrapeSettings(urls, 0.2, "trial")) as served:
        wait_for_scrapes(served)
        pages["/metrics"] = scrape(48)
        wait_for_scrapes(served)
        served.restart()
        wait_for_scrapes(served)
        assert served.client.query("SELECT host, code FROM events") == [{"host": "n1", "code": 48}]
        assert [one["cause"] for one in served.incidents(cause="gpu-memory-fault")] == ["gpu-memory-fault"]
        assert served.client.query("SELECT pool, imported FROM hosts") == [{"pool": "trial", "imported": False}]


def test_failing_targets_are_one_complaint_and_delay_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(scraper, "AT_ONCE", 1)
    monkeypatch.setattr(scraper, "TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(scraper, "MAX_BODY_BYTES", 2**20)
    pages = {"/stuck": None, "/big": "x" * 2**21, "/page": "<html>", "/down": 503}
    pages["/good"] = scrape(host="dcgm-exporter-x7k2p")
    with exporters(pages) as urls, Served(tmp_path / "data", scrape=ScrapeSettings(urls, 0.2)) as served:

        def complaints():
            return served.client.status()["collector_errors"]

        wait_for_scrapes(served, "127.0.0.1")
        eventually(lambda: all(why in "".join(complaints()) for why in ("HTTP 503", "over 1 MiB", "no GPU's values")))
        assert len(complaints()) == 1
        pages.update(dict.fromkeys(("/big", "/page", "/down"), scrape()))
        eventually(lambda: not complaints())


@pytest.mark.slow
def test_a_host_with_an_agent_is_left_to_it(tmp_path):
    pages = {"/metrics": 503}
    with exporters(pages) as urls, Served(tmp_path / "data", scrape=ScrapeSettings(urls, 0.2)) as served:
        served.send("n1", interval=3600 * SECOND, readings=[Reading("", times.now(), {"driver_state": 0})])
        pages["/metrics"] = scrape() + scrape(host="n2")
        wait_for_scrapes(served, "n2")
        assert count(served, "host = 'n1'") == 0


def test_targets_are_hosts_host_lists_or_urls():
    found = targets.expand(["g[1-2]", "g1:9400", "[::1]:81", "https://me:pw@g[3]/gpu", "http://g4"])
    assert [target.url for target in found] == [
        *("http://g1:9400/metrics", "http://g2:9400/metrics", "http://[::1]:81/metrics"),
        *("https://me:pw@g3/gpu", "http://g4:9400/metrics"),
    ]
    for bad in ("ftp://g1", "g1:99999", "g[1-", "", "http://me:secret@g 1", "http://me:secret/x@g1"):
        with pytest.raises(FleetviewError, match=r"scrape\.targets") as error:
            targets.expand([bad])
        assert "secret" not in str(error.value)


def test_relayed_scrapes_give_readings_and_changes_even_when_sent_twice(served):
    start = times.now() - 600 * SECOND
    for step, xid in ((0, 13), (1, 13), (2, 79), (2, 79), (0, 13), (3, 79)):
        body = relayed(scrape(xid), start + 60 * step * SECOND, **{"host.name": "relay"}).SerializeToString()
        answer = served.request("POST", "/v1/metrics", body)
        assert (answer.status, answer.body) == (200, b"")
    assert count(served, "host = 'n1' AND power_watts = 70.5") == 4
    assert served.client.query("SELECT code, count FROM events") == [{"code": 79, "count": 1}]
    served.client.analyze()
    assert served.client.query("SELECT value FROM config WHERE key = 'driver.version'") == [{"value": "570.86.15"}]


def test_an_event_comes_again_with_a_request_that_was_not_stored():
    cache, now = LayoutCache(), times.now()
    requests = [relayed(scrape(xid), now - back * SECOND) for xid, back in ((0, 120), (79, 0), (79, 0))]
    _, first, again = (metrics.decode_message(request, now, cache)[0][0].facts for request in requests)
    assert (len(first.events), first.events, first.interval) == (1, again.events, 120 * SECOND)


@pytest.mark.parametrize(
    ("resource", "host"), [({}, "10.0.0.7"), ({"host.name": "n5"}, "n5"), ({"k8s.node.name": "n6"}, "n6")]
)
def test_the_resource_names_the_host_when_the_label_names_a_pod(resource, host):
    request = relayed(scrape(host="nvidia-dcgm-exporter-x7k2p") + "other_thing 1", times.now(), **resource)
    found, rejections = metrics.decode_message(request, times.now())
    assert ([one.facts.host for one in found], rejections.total) == ([host], 1)


@pytest.mark.parametrize("way", ["import", "scrape", "otlp"])
@pytest.mark.slow
def test_every_real_scrape_is_accepted(tmp_path, corpus, way):
    files = sorted((corpus / "dcgm-exporter").glob("*.prom"))
    pages = {f"/{file.stem}": file.read_text() for file in files}
    gpus = {found[::-1] for text in pages.values() for found in re.findall(r'UUID="(.*?)".*?ostname="(.*?)"', text)}
    with exporters(pages) as urls, Served(tmp_path / "data", scrape=ScrapeSettings(urls * (way == "scrape"))) as served:
        if way == "import":
            assert served.command("import", *files).exit_code == 0
        for text in pages.values() if way == "otlp" else ():
            answer = served.request("POST", "/v1/metrics", relayed(text, times.now()).SerializeToString())
            assert (answer.status, ExportMetricsServiceResponse.FromString(answer.body).ByteSize()) == (200, 0)
        eventually(lambda: count(served) >= len(gpus) > 0)
        assert {(row["host"], row["gpu"]) for row in served.client.query("SELECT host, gpu FROM samples")} == gpus
        # They come from six fleets, on four drivers.
        assert {one["cause"] for one in served.incidents(all=True)} <= {"config-drift"}


@pytest.mark.slow
def test_the_stock_exporter_may_mix_both_sets_of_names(served):
    headers = {"Authorization": f"Bearer {served.token('agent')}"}
    reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{served.url}/v1/metrics", headers=headers), 3_600_000)
    provider = MeterProvider([reader], Resource({"host.name": "n1"}))
    meter = provider.get_meter("test")
    meter.create_gauge("DCGM_FI_DEV_FB_USED").set(2, {"UUID": "GPU-aaaaaaaa-01", "gpu": 0})
    meter.create_gauge("hw.power").set(70.5, {"hw.id": "GPU-aaaaaaaa-01"})
    provider.shutdown()
    assert served.client.query("SELECT host, memory_used_bytes, power_watts FROM samples") == [
        {"host": "n1", "memory_used_bytes": 2**21, "power_watts": 70.5}
    ]


@pytest.mark.slow
def test_the_specifications_examples_are_accepted(served, corpus):
    paths = {"metrics": "/v1/metrics", "logs": "/v1/logs", "events": "/v1/logs"}
    for name, path in paths.items():
        assert served.post_json(path, json.loads((corpus / f"otlp/{name}.json").read_text()))[0] == 200
