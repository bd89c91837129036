"""Requests that share a commit keep their own answers, and driver events wait for no other lane."""

import asyncio
import contextlib
import gzip
import threading

import pytest

from fleetview_agent.export.telemetry import Encoder
from fleetview_collector.api import http
from fleetview_collector.api.otlp_routes import OtlpRoutes
from fleetview_collector.ingest import queue
from fleetview_collector.ingest.otlp import logs, plans
from fleetview_collector.ingest.otlp.requests import Request
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.model.health import Health
from fleetview_collector.model.refusals import Refusals
from fleetview_collector.store.db.database import Database
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts
from tests.rig.facts import xid
from tests.rig.otlp import agent_request


class Intake:
    def __init__(self, database):
        self.writer = Writer(database)
        self.queue = queue.IngestQueue(self.writer, Health(), lambda: None)
        self._routes = OtlpRoutes(self.writer.store, self.queue, Refusals())

    def post(self, body, path=wire.METRICS_PATH, own_host=None):
        async def status():
            try:
                answer = await self._routes.take(Request(path, False, "gzip", body, own_host), "test")
            except Exception as error:
                return http.explain(error, "POST", path)[0]
            return "partial" if answer else 200

        return asyncio.create_task(status())

    def post_xids(self, host, count):
        facts = HostFacts(host, events=[xid(second, 0, 79) for second in range(count)])
        return self.post(gzip.compress(Encoder(facts, 1).logs(facts)), wire.LOGS_PATH)


@pytest.fixture
async def intake(tmp_path):
    with contextlib.closing(Database(tmp_path)) as database:
        made = Intake(database)
        running = asyncio.create_task(made.queue.run_forever())
        yield made
        running.cancel()


def reading(host, **values):
    return gzip.compress(agent_request(host, **{"temperature": 50} | values))


async def test_each_request_of_a_commit_gets_its_own_answer(intake, monkeypatch):
    def fail_on_one(names, *rest, batch=plans._batch):
        assert names.facts.host != "bug"
        return batch(names, *rest)

    monkeypatch.setattr(plans, "_batch", fail_on_one)
    posts = [
        (200, intake.post(reading("first"))),
        (400, intake.post(b"not gzip")),
        (400, intake.post(gzip.compress(agent_request("cut")[:-1]))),
        (403, intake.post(reading("other"), own_host="own")),
        (200, intake.post(reading("own"), own_host="own")),
        ("partial", intake.post(reading("cold", temperature=-500))),
        (200, intake.post(gzip.compress(agent_request("backlog") * 400))),
        (200, intake.post(gzip.compress(b""))),
        (503, intake.post(reading("bug"))),
        (200, intake.post(reading("last"))),
    ]
    assert [await post for _, post in posts] == [status for status, _ in posts]
    assert intake.writer.registry.hosts.keys() == {"first", "own", "cold", "backlog", "last"}


async def test_an_xid_waits_neither_for_the_next_commit_nor_for_a_storm(intake, monkeypatch):
    def hold_large(body, now, decode=logs.decode):
        if b"storm" in body:
            released.wait()
        return decode(body, now)

    released = threading.Event()
    monkeypatch.setattr(logs, "decode", hold_large)
    monkeypatch.setattr(intake.queue._live, "commit_every", 3600)
    assert await asyncio.gather(intake.post(reading("a")), intake.post(reading("b"))) == [200, 200]
    later, storm = intake.post(reading("c")), intake.post_xids("storm", 600)
    try:
        assert await intake.post_xids("broken", 1) == 200
        assert not (later.done() or storm.done())
    finally:
        released.set()
    assert await storm == 200
    later.cancel()


async def test_a_reading_goes_ahead_of_waiting_backlogs(intake, monkeypatch):
    monkeypatch.setattr(intake.queue._backlogs, "rows_per_commit", 1)
    request = Request(wire.METRICS_PATH, False, "identity", b"", None)
    old = [intake.queue.decoder.decode(request, agent_request("old", 10 * n)) for n in range(30)]
    backlogs = [asyncio.create_task(intake.queue.put(batches, is_backlog=True)) for batches in old]
    assert await intake.post(reading("present")) == 200
    assert not backlogs[-1].done()
    assert sum(new["readings"] for new in await asyncio.gather(*backlogs)) >= 2 * 30


async def test_a_storm_is_committed_in_pieces_after_its_hosts_other_events(intake, monkeypatch):
    def noting(batches, submit=intake.writer.submit):
        commits.append([event.code for batch in batches for event in batch.facts.events])
        return submit(batches)

    commits, events = [], [*(xid(line / 1000, 0, 13) for line in range(5000)), xid(4, 1, 79)]
    monkeypatch.setattr(intake.writer, "submit", noting)
    facts = HostFacts("storm", events=events)
    for _ in range(2):
        assert await intake.post(gzip.compress(Encoder(facts, 1).logs(facts)), wire.LOGS_PATH) == 200
    assert (commits[0], max(map(len, commits))) == ([79], queue.STORM_LINES_PER_COMMIT)
    with intake.writer.store.database.cursor() as cursor:
        stored = cursor.execute("SELECT code, sum(count) FROM driver_event GROUP BY code ORDER BY code").fetchall()
    assert stored == [(13, 5000), (79, 1)]
