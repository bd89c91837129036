"""The spool and the sender."""

import gzip
import http.server
import os
import shutil
import threading

import pytest

from fleetview.demo.hosts import H100, SimulatedHost
from fleetview_agent.export.endpoints import of_collector
from fleetview_agent.export.sender import Sender
from fleetview_agent.export.spool import Spool
from fleetview_agent.export.telemetry import Encoder
from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.client.discovery import Address
from fleetview_core.config.settings import AgentSettings
from fleetview_core.model.facts import Reading
from tests.rig.facts import START
from tests.rig.programs import eventually


def payloads(spool, signal):
    return [entry.payload for entry in spool.newest(signal, 1000, 2**30)]


def test_a_full_spool_gives_up_its_oldest_metrics_before_any_event(tmp_path):
    spool = Spool(tmp_path, limit=4 * 4096)
    spool.add("logs", b"xid")
    for number in range(6):
        spool.add("metrics", b"%d" % number)
    assert "the spool was full" in spool.health.detail
    reopened = Spool(tmp_path, limit=4 * 4096)
    assert (payloads(reopened, "logs"), payloads(reopened, "metrics")) == ([b"xid"], [b"5", b"4", b"3"])


def test_the_default_spool_holds_days_of_an_8_gpu_host(tmp_path):
    host, spool = SimulatedHost("gpu001", H100, 1), Spool(tmp_path, 2**30)
    found = [
        Reading(r.gpu, r.at, {metric.key: 1 for metric in GPU_METRICS} | r.values) for r in host.read(START) if r.gpu
    ]
    spool.add("metrics", Encoder(host.blank(), 1).metrics(found))
    (file,) = tmp_path.iterdir()
    assert -(-file.stat().st_size // 4096) * 4096 * 8640 * 3 < AgentSettings().spool_mib * 2**20


@pytest.mark.parametrize("kept", [0, 15])
def test_a_torn_file_costs_only_itself(tmp_path, kept):
    spool = Spool(tmp_path, 2**20)
    for payload in (b"a", b"b", b"c"):
        spool.add("metrics", payload)
    os.truncate(sorted(tmp_path.iterdir())[1], kept)
    assert (payloads(spool, "metrics"), "damaged" in spool.health.detail) == ([b"c", b"a"], True)


def test_with_an_unwritable_spool_data_still_goes_out(tmp_path):
    spool = Spool(tmp_path / "spool", 2**20)
    shutil.rmtree(tmp_path / "spool")
    (tmp_path / "spool").touch()
    spool.add("logs", b"xid")
    assert (payloads(spool, "logs"), spool.health.state == "failed") == ([b"xid"], True)


@pytest.fixture
def deliver(tmp_path):
    """Empties a spool into a server that answers as told, and returns what that server took."""

    def run(entries, answer, is_collector=True, logs=(), meanwhile=None):
        taken, spool = [], Spool(tmp_path, 2**24)

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(status := answer(body))
                self.send_header("Content-Type", "application/x-protobuf" if is_collector else "text/plain")
                if status == 429:
                    self.send_header("Retry-After", "300")
                self.end_headers()
                taken.extend(body.split() if status == 200 else [])

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            for entry in entries:
                spool.add("metrics", entry + b" ")
            for entry in logs:
                spool.add("logs", entry + b" ")
            endpoints = of_collector(Address.parse(f"127.0.0.1:{server.server_port}"))
            sender = Sender(spool, endpoints, lambda: "token", tmp_path / "id", is_collector)
            sender.start()
            meanwhile(sender) if meanwhile else eventually(lambda: not spool.count("metrics"))
            sender.stop(5)
            server.shutdown()
        return taken, spool.health.to_wire()

    return run


def test_a_backlog_goes_newest_first_and_waits_out_refusals_that_are_not_its_fault(deliver):
    entries, refusals = [b"%d" % number for number in range(100)], iter([503, 401])
    assert deliver(entries, lambda _: next(refusals, 200)) == (entries[::-1], "ok")


def test_new_data_goes_ahead_while_a_backlog_is_told_to_wait(deliver):
    def meanwhile(sender):
        eventually(lambda: len(refused) == 2)
        for signal, payload in (("metrics", b"reading "), ("logs", b"xid ")):
            sender.send(signal, payload)
            sender.wake()
            eventually(lambda: len(sender.spool) == 4)

    def answer(body):
        if len(body.split()) == 1:
            return next(outage, 200)
        refused.append(body)
        return 429

    refused, outage = [], iter([503])
    taken, _ = deliver([b"a", b"b", b"c"], answer, logs=[b"x", b"y", b"z"], meanwhile=meanwhile)
    assert (sorted(taken[:2]), taken[2:], len(refused)) == ([b"c", b"z"], [b"reading", b"xid"], 2)


def test_only_the_request_that_the_collector_calls_bad_is_dropped(deliver):
    taken, state = deliver([b"a", b"bad", b"c"], lambda body: 400 if b"bad" in body else 200)
    assert (taken, "HTTP 400" in state) == ([b"c", b"a"], True)


@pytest.mark.parametrize("status", [404, 503])
def test_a_receiver_that_takes_no_logs_still_gets_the_metrics(deliver, status):
    taken, _ = deliver([b"a", b"b"], lambda body: status if b"log" in body else 200, is_collector=False, logs=[b"log"])
    assert taken == [b"a", b"b"]


def test_another_receiver_gets_the_oldest_first_and_what_it_refuses_is_dropped(deliver):
    entries, outage = [b"%03d" % number for number in range(100)], iter([503])
    taken, state = deliver(entries, lambda body: next(outage, 400 if b"040" in body else 200), is_collector=False)
    assert (taken, "HTTP 400" in state) == (entries[:40] + entries[41:], True)


def test_a_reused_layout_gives_the_same_bytes_as_a_new_one():
    host = SimulatedHost("gpu001", H100, 1)
    encoder = Encoder(host.blank(), 1)
    for step in range(6):
        found = host.read(START + step)[step % 2 :]
        assert encoder.metrics(found) == Encoder(host.blank(), 1).metrics(found)
