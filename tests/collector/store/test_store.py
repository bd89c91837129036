"""The store's promises to the rest of the collector: snapshots that never change, and a feed that loses nothing."""

import contextlib
import random
import re
import threading
from collections import defaultdict

import duckdb
import numpy as np
import pytest

from fleetview_collector.ingest.writer import Writer
from fleetview_collector.model import batch
from fleetview_collector.model.latest import LatestReadings
from fleetview_collector.store.db import feed
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.db.feed import ChangeKind
from fleetview_collector.store.state import records
from fleetview_core.config.alert_settings import AlertSettings, NotifySettings
from fleetview_core.config.settings import ArchiveSettings
from fleetview_core.model.facts import HostFacts, Snapshot, Topic
from fleetview_core.util.times import FOREVER, MINUTE, SECOND, now
from tests.rig.facts import START, boot, gpus, readings, xid
from tests.rig.fleets import send_host, xid_at
from tests.rig.programs import eventually
from tests.rig.receivers import Hook
from tests.rig.served import Served


@pytest.fixture
def writer(tmp_path):
    with contextlib.closing(Database(tmp_path)) as database:
        yield Writer(database)


def live(host, **facts):
    made = batch.from_import(HostFacts(host, **facts), None, False, now())
    made.imported = False
    return [made]


def test_a_snapshot_stays_as_it_was_while_the_fleet_grows(writer):
    writer.commit(live("a", gpus=gpus(1), readings=readings(0, 0, 10, temperature=40)))
    before = writer.store.snapshot
    for step in range(1, 30):
        writer.commit(live("a", gpus=gpus(step), readings=readings(range(step), 10 * step, 10 * step + 1)))
        writer.commit(live(f"host{step}", gpus=gpus(2), readings=readings([0, 1], 0, 10)))
    (device,) = before.registry.hosts["a"].gpus
    assert (list(before.registry.hosts), before.registry.hosts["a"].newest) == (["a"], START)
    assert before.registry.latest.value("temperature", device.key) == 40
    assert (len(writer.registry.hosts), writer.registry.latest.value("temperature", device.key)) == (30, 50)


def test_a_commit_that_fails_leaves_no_trace(writer, monkeypatch):
    before = writer.store.snapshot
    with monkeypatch.context() as broken:
        broken.setattr(records, "write_snapshots", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            writer.commit(live("ghost", gpus=gpus(8), readings=readings(0, 0, 10)))
    assert writer.store.snapshot is before
    writer.commit(live("a", gpus=gpus(1), readings=readings(0, 0, 10)))
    changes = feed.read(writer.store.database.cursor(), 0, FOREVER, list(ChangeKind))
    assert (list(writer.registry.hosts), list(writer.registry.devices), list(changes.of(*ChangeKind))) == (
        ["a"],
        [0],
        ["a"],
    )


def test_the_feed_gives_each_hosts_earliest_change_after_an_offset(writer):
    database = writer.store.database
    writer.commit(live("a", gpus=gpus(1), readings=readings(0, 100, 110)))
    feed.Offset(database, "slow").advance(first := writer.store.snapshot.position, save=True)
    writer.commit(live("a", readings=readings(0, 200, 210)) + live("b", events=[xid(30, 0, 79)]))
    writer.commit(live("a", readings=readings(0, 150, 160)))
    feed.Offset(database, "quick").advance(writer.store.snapshot.position, save=True)
    database.write(feed.trim, {"slow": list(ChangeKind), "quick": list(ChangeKind)})
    assert feed.Offset(database, "slow").position == first
    changes = feed.read(database.cursor(), first, FOREVER, [ChangeKind.READINGS, ChangeKind.EVENTS])
    assert changes.by_kind == {"readings": {"a": START + 150 * SECOND}, "events": {"b": START + 30 * SECOND}}
    # One that is stuck keeps only what it reads.
    database.write(feed.trim, {"slow": [ChangeKind.READINGS], "quick": list(ChangeKind)})
    assert list(feed.read(database.cursor(), 0, FOREVER, [ChangeKind.READINGS, ChangeKind.EVENTS]).by_kind) == [
        "readings"
    ]


def test_what_is_sent_again_is_no_change(writer):
    def send():
        config = Snapshot(Topic.CONFIG, "", START, {"driver.version": "580.95"})
        writer.commit(live("a", gpus=gpus(1), readings=readings(0, 0, 30), events=[boot(0)], snapshots=[config]))
        position = writer.store.snapshot.position
        return set(feed.read(writer.store.database.cursor(), position - 1, position, list(ChangeKind)).by_kind)

    assert send() == {"readings", "events", "milestones", "config", "history"}
    assert send() == set()


def test_positions_rise_across_a_restart_with_the_clock_set_back(writer):
    writer.commit(live("a", gpus=gpus(1), readings=readings(0, 0, 10)))
    restarted = Writer(writer.store.database, clock=lambda: START)
    restarted.commit(live("a", readings=readings(0, 10, 20)))
    assert restarted.store.snapshot.position > writer.store.snapshot.position


@pytest.mark.parametrize("seed", range(5))
def test_every_version_of_the_latest_readings_equals_a_plain_copy(seed):
    chance, latest, expected, versions = random.Random(seed), LatestReadings.empty(), {}, []
    for step in range(1, 80):
        size = 1 + step // 4
        keys = np.sort(chance.choices(range(size), k=chance.randint(1, 9)))
        moments = np.full(len(keys), step if chance.random() < 0.8 else 0)
        values = np.array([[chance.random()] * len(batch.COLUMN) for _ in keys])
        latest = latest.with_room_for(size).with_readings(keys, moments, keys, values, FOREVER // 2)
        for key, at, row in zip(keys.tolist(), moments.tolist(), values, strict=True):
            expected[key] = max((at, row[0]), expected.get(key, (-1,)), key=lambda pair: pair[0])
        versions.append((latest, dict(expected)))
    for version, then in versions:
        assert {key: (version.times[key], version.value("power", key)) for key in then} == then
        assert np.isnan(version.value("power", -1))


def test_a_lost_database_is_named_in_status(tmp_path):
    with Served(tmp_path) as served:
        send_host(served, "a", 2, start=now() - 2 * MINUTE)
    with served:
        assert served.client.status()["collector_errors"] == []
    (tmp_path / "fleetview.duckdb").unlink()
    with served:
        (error,) = eventually(lambda: served.client.status()["collector_errors"])
    assert "fleetview.duckdb was missing" in error


def test_one_thread_makes_every_change_to_the_database(tmp_path, monkeypatch):
    writers, execute = defaultdict(set), duckdb.DuckDBPyConnection.execute

    def watched(cursor, sql, *rest):
        for table in re.findall(r"(?:INSERT INTO|MERGE INTO|DELETE FROM|UPDATE|(?:DROP|ALTER) TABLE) (\w+)", sql):
            writers[table].add(threading.current_thread().name)
        return execute(cursor, sql, *rest)

    archive, start = ArchiveSettings(url=str(tmp_path / "archive"), site="east"), now() - 30 * MINUTE
    with (
        Hook() as hook,
        Served(
            tmp_path / "data",
            archive=archive,
            alerts=AlertSettings(group_wait=0),
            notify={"ops": NotifySettings(url=hook.url)},
        ) as served,
    ):
        monkeypatch.setattr(duckdb.DuckDBPyConnection, "execute", watched)
        send_host(served, "a", 30, start=start, fails=[(20, 30)], events=[xid_at(29, 0, 119, start=start)])
        hook.wait(1)
        served.client.ack("a")
        assert served.command("report").exit_code == 0
        assert served.command("archive", "sync").exit_code == 0
    assert {"reading", "span", "incident", "action", "change", "alert_outbox", "sealed_file", "archived_file"} <= set(
        writers
    )
    assert set().union(*writers.values()) == {"writer_0"}, writers
