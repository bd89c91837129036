"""Real collectors archive to a folder, and the commands answer from it."""

import json
import random
import shutil

import duckdb
import pytest

from fleetview_collector.archive import overlaps, reader
from fleetview_collector.archive.overlaps import Coverage
from fleetview_core.config.settings import ArchiveSettings, RetentionSettings
from fleetview_core.model.facts import Reading
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import MINUTE, now
from tests.rig import multi_site
from tests.rig.facts import START, gpus, readings, uuid, xid
from tests.rig.fleets import between, send_host, xid_at
from tests.rig.multi_site import FLAGS, PERIOD, ask, run
from tests.rig.served import Served


def collector(folder, site="east", data=None, **settings):
    return Served(folder / (data or site), archive=ArchiveSettings(f"file://{folder}/archive", site), **settings)


def rows(folder, table, columns="count(*)"):
    """As a reader that knows nothing of manifests sees them."""
    files = f"{folder}/archive/v1/{table}/**/*.parquet"
    return (
        duckdb.connect().execute(f"SELECT {columns} FROM read_parquet(?, hive_partitioning = true)", [files]).fetchall()
    )


@pytest.mark.slow
def test_the_archive_answers_as_its_collectors_do(tmp_path, monkeypatch):
    archive = ("--archive", f"file://{tmp_path}/archive")
    with collector(tmp_path, "east") as east, collector(tmp_path, "west") as west:
        clients = {"east": east.client, "west": west.client}
        for site, served in (("east", east), ("west", west)):
            multi_site.fill(served, site)
            assert f"Site {site} is in file://" in served.command("archive", "sync").output
        multi_site.check_against_collectors(clients, *archive)
        own = east.client.report(**PERIOD)
        for table in ("samples", "events", "config", "availability", "incidents", "gpus"):
            counts = [client.query(f"SELECT count(*) AS n FROM {table}")[0]["n"] for client in clients.values()]
            assert rows(tmp_path, table, "count_if(site = 'east'), count_if(site = 'west')") == [tuple(counts)]
    report = ask("report", "--site", "east", *FLAGS, *archive)
    for key in ("groups", "timeline", "by_cause", "mttr_seconds"):
        assert report["availability"][key] == own["availability"][key]
    assert multi_site.without_site(report["availability"]["drops"], "east") == own["availability"]["drops"] != []
    assert multi_site.without_site(report["drift"]["new"], "east") == own["drift"]["new"] != []
    assert report["xid"]["by_code"][0]["contrast"] == "at east, " + own["xid"]["by_code"][0]["contrast"]
    by_host = ask("availability", "--by", "host", "--hosts", "gpu001,west/gpu002", *FLAGS, *archive)
    assert sorted(group["group"] for group in by_host["groups"]) == ["east/gpu001", "west/gpu001", "west/gpu002"]
    explained = run("events", *FLAGS, *archive).output
    assert "First fault" in explained and "east/gpu002,west/gpu002" in explained
    assert "By site" in run("report", *FLAGS, *archive).output
    assert "No known host" in run("events", "--hosts", "north/gpu001", *archive).output
    assert "It has: east, west" in run("events", "--site", "north", *archive).output
    monkeypatch.setattr(reader, "LIGHT_ROWS", 0)
    assert ask("availability", "--by", "host", "--hosts", "gpu001,west/gpu002", *FLAGS, *archive) == by_host


@pytest.mark.slow
def test_a_late_value_replaces_its_row_and_a_repeated_sync_uploads_no_reading_again(tmp_path):
    with collector(tmp_path) as served:
        served.send(gpus=gpus(1), readings=readings(0, 0, 100))
        served.client.archive_sync()
        served.send(readings=[Reading(uuid(0), START, {"power": 300_000})], events=[xid(5, 0, 31)])
        served.client.archive_sync()
        assert rows(tmp_path, "samples", "count(*), sum(power_watts), count(temperature_celsius)") == [(10, 300, 10)]
        before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("archive/v1/[se]*/**/*.parquet")}
        served.restart()
        assert served.client.archive_sync()["files_waiting"] == 0
        assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("archive/v1/[se]*/**/*.parquet")} == before
        for path in tmp_path.glob("archive/v1/samples/*/*/*"):
            path.write_bytes(b"torn")
        served.client.archive_sync(afresh=True)
        next(tmp_path.glob("archive/v1/_versions/*/*/events-*")).unlink()
        served.client.archive_sync()
    assert ask("analyze", "--archive", tmp_path / "archive")["readings"] == 10
    assert len(ask("events", "--archive", tmp_path / "archive")) == 1


@pytest.mark.slow
def test_retention_waits_for_an_archive_that_is_away_and_half_an_update_is_not_seen(tmp_path):
    archive, stored = tmp_path / "archive", "SELECT count(*) AS n FROM samples"
    with collector(tmp_path, retention=RetentionSettings(disk_gib=1e-9)) as served:
        served.send(gpus=gpus(1), events=[xid(5, 0, 31)])
        served.client.archive_sync()
        archive.rename(tmp_path / "unmounted")
        served.send(readings=readings(0, 0, 100), events=[xid(900, 0, 13)])
        refused = served.command("archive", "sync")
        assert refused.exit_code == 1 and "Is it mounted?" in refused.output and not archive.exists()
        served.client.seal()
        assert served.client.query(stored) == [{"n": 10}]
        assert served.client.archive_status()["files_waiting"] == 1
        assert "Archiving fails" in " ".join(served.client.status()["collector_errors"])
        # Back, but with room for only part of the update.
        (versions,) = tmp_path.glob("unmounted/v1/_versions/east/*")
        versions.rename(tmp_path / "aside")
        versions.touch()
        (tmp_path / "unmounted").rename(archive)
        with pytest.raises(FleetviewError, match="Cannot use the archive"):
            served.client.archive_sync()
    (versions,) = archive.glob("v1/_versions/east/*")
    versions.unlink()
    (tmp_path / "aside").rename(versions)
    assert rows(tmp_path, "samples") == [(10,)]
    assert ask("analyze", "--archive", archive)["readings"] == 0
    assert [one["code"] for one in ask("events", "--archive", archive)] == [31]
    with served:
        served.client.archive_sync()
        served.client.seal()
        assert served.client.query(stored) == [{"n": 0}]
        assert ask("analyze", "--archive", archive)["readings"] == 10
        assert [one["code"] for one in ask("events", "--archive", archive)] == [31, 13]
        # Its readings have expired here, so the index is rebuilt from the archive's own files.
        for damaged in ("_manifests/east/*", "_versions/east/*/samples-*"):
            for path in archive.glob(f"v1/{damaged}"):
                path.write_bytes(b"")
            assert "archive sync --afresh` at site east" in run("analyze", "--archive", archive).output
            served.client.archive_sync(afresh=True)
            assert ask("analyze", "--archive", archive)["readings"] == 10
        shutil.rmtree(archive)
        assert served.command("archive", "sync", "--afresh").exit_code == 0
        assert rows(tmp_path, "events") == [(2,)]


@pytest.mark.slow
def test_a_new_collector_adds_to_its_site_and_one_collector_is_never_two_sites(tmp_path):
    for data, code in (("lost", 31), ("new", 13)):
        with collector(tmp_path, data=data) as served:
            served.send(gpus=gpus(1), events=[xid(code, 0, code)])
            served.client.archive_sync()
    assert [one["code"] for one in ask("events", "--archive", tmp_path / "archive")] == [13, 31]
    with collector(tmp_path, "west", data="new") as served, pytest.raises(FleetviewError, match="as site east"):
        served.client.archive_sync()
    manifest = next(tmp_path.glob("archive/v1/_manifests/east/*"))
    (part,) = json.loads(manifest.read_text())["tables"]["events"].values()
    (tmp_path / "archive" / part["path"]).write_bytes(b"torn")
    assert "archive sync --afresh` at site east" in run("events", "--archive", tmp_path / "archive").output
    (tmp_path / "archive/v2/samples").mkdir(parents=True)
    assert "format 2, which is newer" in run("events", "--archive", tmp_path / "archive").output


@pytest.mark.slow
def test_a_restored_collector_erases_nothing_and_carries_on_when_told(tmp_path):
    archive, clock = ("--archive", tmp_path / "archive"), now()
    with collector(tmp_path) as served:
        served.send(gpus=gpus(1), readings=readings(0, -300, -200, start=clock), events=[xid(5, 0, 31)])
        served.client.archive_sync()
        served.command("backup", tmp_path / "backup.tar")
        served.send("lost", gpus=gpus(1), readings=readings(0, -100, 0, start=clock), events=[xid(900, 0, 13)])
        served.client.archive_sync()
    before = ask("availability", *archive)
    assert run("restore", tmp_path / "backup.tar", "--data", tmp_path / "restored").exit_code == 0
    with collector(tmp_path, data="restored") as served:
        served.send("later", gpus=gpus(1), readings=readings(0, 0, 50), events=[xid(1800, 0, 43)])
        assert "archive sync --restored" in " ".join(served.command("archive", "sync").output.split())
        assert ask("availability", *archive) == before
        served.client.archive_sync(restored=True)
        served.restart()
        served.client.archive_sync()
    assert [one["code"] for one in ask("events", *archive)] == [31, 13, 43]
    assert (rows(tmp_path, "events"), rows(tmp_path, "samples"), rows(tmp_path, "collectors")) == (
        [(3,)],
        [(25,)],
        [(2,)],
    )
    again = ask("availability", "--until", before["until"], *archive)
    assert [again[key] for key in multi_site.SECONDS] == [before[key] for key in multi_site.SECONDS]


@pytest.mark.slow
def test_a_host_that_moves_between_a_sites_collectors_counts_once(tmp_path):
    archive, fault = ("--archive", tmp_path / "archive"), [xid_at(20, 0, 31)]
    with collector(tmp_path, data="old") as old, collector(tmp_path, data="new") as new:
        send_host(old, "stays", 300)
        send_host(old, "stays-too", 300)
        send_host(old, "moves", 110, fails=[(50, 60)], events=fault)
        send_host(new, "moves", 300, since=100, fails=[(200, 220)], events=fault)
        old.client.archive_sync()
        ends = {"east": old.client.archive_status()["as_of"]}
        new.client.archive_sync()
        assert old.client.availability(hosts="moves", **between(0, 290))["unknown_seconds"] > 0
    period = between(0, 290)
    found = ask("availability", "--hosts", "moves", "--since", period["since"], "--until", period["until"], *archive)
    # Of its two GPUs.
    assert [found[key] for key in multi_site.SECONDS] == [2 * 260 * 60, 2 * 30 * 60, 0, 0, 4]
    assert (found["sites"], len(ask("events", *archive))) == (ends, 1)


def test_each_moment_of_a_shared_host_has_exactly_one_owner():
    chance = random.Random(1)
    for _ in range(500):
        coverages = {}
        for name in "abc":
            first, last, as_of = sorted(chance.sample(range(1, 40), 3))
            coverages[name] = Coverage(
                chance.choice([0, as_of // 2]), as_of, *chance.choice([(first, last), (None, None)])
            )
        owned = overlaps.owned_periods(coverages)
        for at in range(40):
            covering = {name: one for name, one in coverages.items() if one.begins <= at < one.as_of}
            hearing = [
                name for name, one in covering.items() if one.first_seen and one.first_seen <= at < one.last_seen
            ]
            owners = [name for name, own in owned.items() for since, until in own if since <= at < until]
            assert len(owners) == bool(covering) and set(owners) <= set(hearing or covering)


def test_an_old_archive_is_no_all_clear(tmp_path):
    with collector(tmp_path) as served:
        send_host(served, "gpu001", 10, drivers=[(0, "570.86")])
        served.client.archive_sync()
    archive = ("--archive", tmp_path / "archive")
    assert run("drift", "--check", *archive).exit_code == 0
    for minutes, arguments, code in ((20, ("events", "--since", "1h"), 0), (200, ("drift", "--check"), 3)):
        (manifest,) = tmp_path.glob("archive/v1/_manifests/*/*")
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"as_of": now() - minutes * MINUTE}))
        done = run(*arguments, *archive)
        assert (done.exit_code, "Site east is archived only up to" in done.stderr) == (code, True)


def test_a_forgotten_flag_costs_no_reading(tmp_path):
    retention, stored = RetentionSettings(disk_gib=1e-9), "SELECT count(*) AS n FROM samples"
    with collector(tmp_path) as served:
        assert "without --archive" in served.command("archive", "stop").output
    with Served(tmp_path / "east", retention=retention) as served:
        served.send(gpus=gpus(1), readings=readings(0, 0, 100))
        for expected in (10, 0):
            served.client.seal()
            served.client.seal()
            assert served.client.query(stored) == [{"n": expected}]
            assert ("now has no --archive" in " ".join(served.client.status()["collector_errors"])) == bool(expected)
            assert served.command("archive", "stop").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (("events", "--archive", "https://key:secret@s3.example.org/b"), "'https://...@s3.example.org/b' is not an"),
        (("events", "--archive", "s3:/gpus"), "'s3:/gpus' is not an"),
        (("events", "--archive", "s3://"), "Write s3://BUCKET/PREFIX"),
        (("events", "--archive", "file:///no/such/folder"), "is not a folder here"),
        (("events", "--archive", "{folder}"), "Nothing is archived"),
        (("events", "--scheduler", "tcp://127.0.0.1:1"), "--scheduler needs --archive"),
        (("collector", "--archive", "{folder}", "--data", "{folder}/data"), "Give --site NAME"),
        (("--site", "../up", "collector", "--archive", "{folder}"), "a site's name has"),
    ],
)
def test_a_slip_is_named(tmp_path, arguments, said):
    done = run(*(one.format(folder=tmp_path) for one in arguments))
    assert done.exit_code and said in done.output
