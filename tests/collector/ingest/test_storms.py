"""Kernel lines sent one record each, as a log shipper does."""

import contextlib
import random
from collections import Counter

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from fleetview_collector.ingest.otlp import logs
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.state import storms
from fleetview_core.catalog.xids import details
from fleetview_core.model import wire
from fleetview_core.util.times import MINUTE, SECOND, now
from tests.rig.facts import START, pci
from tests.rig.fleets import at, running, send_host

BOOT = "Linux version 6.8.0 (builder@example)"


def line(gpu, code, text, word="Xid"):
    return f"{'NVRM' if word == 'Xid' else 'nvidia-nvswitch0'}: {word} (PCI:{pci(gpu)[:-2]}): {code}, {text}"


def request(lines, host="a"):
    made = ExportLogsServiceRequest()
    resource = made.resource_logs.add()
    resource.resource.attributes.add(key=wire.HOST_NAME).value.string_value = host
    records = resource.scope_logs.add().log_records
    for moment, text in lines:
        records.add(time_unix_nano=moment * 1000).body.string_value = text
    return made.SerializeToString()


def ship(served, lines):
    assert served.request("POST", wire.LOGS_PATH, request(lines)).body == b""


def storm(chance, size):
    kinds = [(0, 13, ""), (1, 13, ""), (1, 31, ""), (2, 12028, "Non-fatal, ")]
    chosen = [*chance.choices(kinds, k=size), (1, 79, ""), (3, 13, ""), (2, 12028, "Fatal, ")]
    chance.shuffle(chosen)
    return [
        (
            START + number * 2 * MINUTE // len(chosen),
            line(gpu, code, f"{word}pid={chance.randrange(50)}, name=x, Ch {number:x}", "SXid" if word else "Xid"),
        )
        for number, (gpu, code, word) in enumerate(chosen)
    ]


def summary(rows):
    """By what the rules can tell apart: the number of lines, and the times of the first and the last."""
    found = {}
    for address, code, message, count, first, last in rows:
        before = found.get(key := (address, code, details(message).fatal), (0, first, last))
        found[key] = (before[0] + count, min(before[1], first), max(before[2], last))
    return found


def expected(lines):
    events = logs.decode(request(lines), now())[0][0].facts.events
    assert len(events) == len(lines)
    return summary((one.pci, one.code, one.message, 1, one.at, one.at) for one in events)


def stored(database):
    rows = "SELECT pci, code, message, count, ts, last_ts FROM driver_event ORDER BY ALL"
    return database.cursor().execute(rows).fetchall()


def deliver(writer, chance, lines):
    """In random order and batches. Returns how many rows changed."""
    lines, changed = chance.sample(lines, len(lines)), 0
    while lines:
        size = chance.choice([1, 100, 800])
        changed += writer.commit(logs.decode(request(lines[:size]), now())[0])["events"]
        lines = lines[size:]
    return changed


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_each_line_counts_once_however_it_is_delivered(tmp_path, seed):
    chance = random.Random(seed)
    lines = storm(chance, 1500)
    with contextlib.closing(Database(tmp_path)) as database:
        deliver(Writer(database), chance, lines + chance.sample(lines, 500))
        rows = stored(database)
    assert summary(rows) == expected(lines)
    assert max(Counter((*row[:2], row[4] // MINUTE) for row in rows).values()) <= 22
    with contextlib.closing(Database(tmp_path)) as database:
        assert (deliver(Writer(database), chance, lines), stored(database)) == (0, rows)


def test_a_storm_that_was_stored_one_row_a_line_is_folded_at_the_start(tmp_path, monkeypatch):
    chance = random.Random(0)
    lines = storm(chance, 1000)
    monkeypatch.setattr(storms, "_STORED_AT_ONCE", 600)
    with contextlib.closing(Database(tmp_path)) as database:
        with monkeypatch.context() as earlier:
            earlier.setattr(storms, "fold", lambda _, events, __: (events, 0))
            earlier.setattr(storms, "fold_stored", lambda _: None)
            Writer(database).commit(logs.decode(request(lines), now())[0])
        cursor = database.cursor()
        cursor.execute("INSERT INTO event_owner BY NAME SELECT host, id, 'job 1' AS job FROM driver_event")
        assert len(stored(database)) == len(lines)
        writer = Writer(database)
        rows = stored(database)
        assert (summary(rows), len(rows) < 250) == (expected(lines), True)
        owned = "SELECT count(*), count(job) FROM driver_event FULL JOIN event_owner USING (host, id)"
        assert cursor.execute(owned).fetchall() == [(len(rows), len(rows))]
        assert (deliver(writer, chance, lines), stored(database)) == (0, rows)


@pytest.mark.slow
def test_a_storms_jobs_are_named_and_a_restart_within_it_separates_two_faults(served):
    send_host(served, "a", 5, snapshots=[running(0, "a", 0, 7, "1", "ann"), running(1.4, "a", 0, 8, "2", "bob")])
    ship(served, [(at(1) + n * SECOND // 10, line(0, 13, f"pid={7 + (n >= 300)}, name=x, Ch {n}")) for n in range(500)])
    served.client.analyze()
    jobs = Counter()
    for event in served.client.events():
        jobs[event["job"]] += event["count"]
    assert jobs == {"job 1": 300, "job 2": 200}
    lines = [(at(5) + n * SECOND // 10, line(1, 119, f"Timeout {n}")) for n in (*range(100), *range(400, 500))]
    ship(served, [*lines[:100], (at(5.5), BOOT)])
    ship(served, lines[100:])
    found = [one for one in served.incidents(all=True) if 119 in one["codes"] and one["cause"] != "repeat-offender"]
    rows = served.client.query("SELECT max(last_ts - ts) < INTERVAL 10 SECONDS AS apart FROM events WHERE code = 119")
    assert (rows, found[0]["state"]) == ([{"apart": True}], "open")


@pytest.mark.slow
def test_a_storm_that_goes_on_after_it_was_resolved_opens_again(served):
    served.clock.skip(MINUTE - served.clock() % MINUTE + 10 * SECOND)
    first = served.clock() - 5 * SECOND
    lines = [(first + n, line(0, 119, f"Timeout {n}")) for n in range(100)]
    ship(served, lines)
    (found,) = served.incidents()
    assert served.command("resolve", found["id"], "--comment", "reset").exit_code == 0
    ship(served, lines)
    assert served.incidents() == []
    served.clock.skip(2 * SECOND)
    ship(served, [(served.clock(), line(0, 119, "Timeout again"))])
    assert sorted(one["state"] for one in served.incidents(all=True)) == ["closed", "open"]
