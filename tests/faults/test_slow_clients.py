"""Clients that trickle, stall or never read, on the collector's port; and a collector that stalls on an agent."""

import contextlib
import signal
import socket
import time

import pytest

from fleetview_agent.export.telemetry import Encoder
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts
from tests.rig.facts import readings
from tests.rig.programs import eventually, peak_mib

IMPATIENT = """
from fleetview_collector.app import server
server.IDLE_CONNECTION_SECONDS = server.http.BODY_SECONDS = 2
"""


@pytest.fixture
def connect(site):
    with contextlib.ExitStack() as opened:

        def connect(sent=b""):
            address = ("127.0.0.1", int(site.url.rpartition(":")[2]))
            client = opened.enter_context(socket.create_connection(address, timeout=30))
            client.sendall(sent)
            return client

        yield connect


def head(site, length):
    return (
        f"POST {wire.METRICS_PATH} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {site.token('agent')}\r\n"
        f"Content-Type: {wire.PROTOBUF}\r\nContent-Length: {length}\r\n\r\n"
    ).encode()


@pytest.mark.slow
def test_stalled_clients_hold_nobody_up_and_are_let_go(site, connect):
    site.run_first(IMPATIENT)
    site.start_collector()
    body = Encoder(HostFacts("stalled"), 1).metrics(readings(0, 0, 100))
    silent = [connect(sent) for sent in (b"", head(site, len(body))[:40]) for _ in range(100)]
    halfway = [connect(head(site, len(body)) + body[:100]) for _ in range(100)]
    connect(head(site, len(body)) + body[:100]).close()
    site.send(readings=readings(0, 0, 100))
    assert {client.recv(12) for client in halfway} == {b"HTTP/1.1 503"}
    assert {client.recv(12) for client in silent} == {b""}
    assert [host["host"] for host in site.client.hosts()] == ["gpu001"]


@pytest.mark.slow
def test_stalled_uploads_share_bounded_memory_and_a_slow_small_one_still_lands(site, connect):
    site.start_collector().send(readings=readings(0, 0, 100))
    body = Encoder(HostFacts("slow"), 1).metrics(readings(0, 0, 100))
    slow, before, part = connect(head(site, len(body))), peak_mib(site.collector.process), bytes(30 * 2**20)
    stalled = []
    for start in range(20):
        slow.sendall(body[start : start + 1])
        stalled.append(connect(head(site, len(part) + 1)))
        with contextlib.suppress(ConnectionError):
            stalled[-1].sendall(part)
    slow.sendall(body[20:])
    assert slow.recv(12) == b"HTTP/1.1 200"
    assert peak_mib(site.collector.process) - before < 300
    assert stalled[-1].recv(12) == b"HTTP/1.1 429"
    for client in stalled:
        client.close()
    # Their room is given back: this is read to its end, before it is refused.
    eventually(lambda: site.request("POST", wire.METRICS_PATH, part * 2).status == 413)


@pytest.mark.slow
def test_an_agent_keeps_reading_while_its_collector_is_frozen(site, machine):
    site.start_collector().start_agent(machine, interval=0.2)
    eventually(lambda: site.client.status()["gpus"]["available"])
    site.collector.process.send_signal(signal.SIGSTOP)
    try:
        machine.log(machine.xid_line(0, 31))
        eventually(lambda: len(list(machine.state.glob("spool/*.metrics.gz"))) >= 30)
        waiting, thawed = list(machine.state.glob("spool/*.gz")), round(time.time() * 1e6)
    finally:
        site.collector.process.send_signal(signal.SIGCONT)
    eventually(lambda: not any(path.exists() for path in waiting))
    rows, distinct = site.count(f"samples WHERE epoch_us(ts) < {thawed}", "[count(*), count(DISTINCT (gpu, ts))]")
    assert (rows == distinct >= 4 * 25, [one["count"] for one in site.client.events()]) == (True, [1])
