"""A data folder and an archive in format 1, as the commits d00efaa and 4fdee32 wrote them before the release."""

import re
import signal
from pathlib import Path

import duckdb
import pytest

from fleetview_collector.store.db import migrations
from tests.faults.sites import FaultSite
from tests.releases.sites import extract
from tests.rig.facts import readings, uuid
from tests.rig.multi_site import ask

CURRENT = migrations.format_version()

# Applying it twice, or by half, shows in the events.
NEXT_RELEASE = """
import os
from fleetview_collector.store.db import migrations
def step(cursor):
    cursor.execute("UPDATE driver_event SET count = count + 10")
    if os.environ.get("DIE"):
        os.kill(os.getpid(), 9)
    cursor.execute("CREATE TABLE added AS FROM reading; ALTER TABLE added ADD COLUMN more BIGINT")
migrations.STEPS.append(step)
"""


@pytest.fixture
def site(tmp_path):
    with FaultSite(tmp_path) as made:
        yield made


def unpack(site):
    extract("data", site.data, "prerelease")
    # The sample only gets older.
    site.environment["FLEETVIEW_RETENTION_SAMPLES"] = "36500d"


def assert_all_there(site, xids=1):
    figures = "[count(*), sum(temperature_celsius), sum(power_watts)]"
    assert site.count("samples", figures) == [140, 120 * 50 + 20 * 60, 5 * 300]
    assert [(one["code"], one["gpu"], one["count"]) for one in site.client.events()] == [(119, uuid(0), xids)]
    assert site.count("actions", "list(author || ' ' || comment)") == ["ada kept"]


def content(site):
    kept = [*site.data.glob("fleetview.duckdb*"), *site.data.glob("sealed/*/*"), site.data / "collector.format"]
    return {path: path.read_bytes() for path in kept}


def refusal(site):
    before, done = content(site), site.run("collector", "--data", site.data, "--listen", "127.0.0.1:0")
    assert (done.returncode, content(site) == before) == (1, True)
    return done.stderr


def test_the_data_folder_opens_whole_and_takes_more(site):
    unpack(site)
    assert_all_there(site.start_collector())
    site.send(readings=readings([0, 1], 500, 800))
    assert site.client.seal()["readings"] == 160
    assert [one["cause"] for one in site.client.incidents()] == ["gsp-timeout"]
    assert site.client.status()["collector_errors"] == []


def test_the_archive_is_read_whole(tmp_path):
    extract("archive", tmp_path, "prerelease")
    flags = ("--archive", tmp_path, "--since", "2026-03-31T14:00Z", "--until", "2026-04-01T10:00Z")
    report, rescan = ask("report", *flags), ask("analyze", *flags)
    # Two GPUs for 300 minutes, and one each for 118, 117 and 116.
    assert report["availability"]["unavailable_seconds"] == 951 * 60
    assert [drop["hosts"] for drop in report["availability"]["drops"]] == [[f"gpu00{n}" for n in range(1, 5)]]
    assert "4 of 4 hosts on driver 580.95" in report["xid"]["by_code"][0]["contrast"]
    assert [(one["code"], one["count"]) for one in ask("events", *flags)] == [(119, 1)] * 4 + [(31, 1)] * 3
    assert (rescan["readings"], [one["cause"] for one in rescan["incidents"]]) == (3100, ["straggler"])


@pytest.mark.slow
def test_a_migration_is_applied_once_though_killed_during_it_and_after_it(site):
    unpack(site)
    site.run_first(NEXT_RELEASE)
    dying = site.start("collector", "--data", site.data, "--listen", "127.0.0.1:0", environment={"DIE": "1"})
    assert dying.process.wait(120) == -signal.SIGKILL
    assert "Nothing was changed" in refusal(site)
    for _ in range(2):
        assert_all_there(site.start_collector(), xids=11)
        site.kill_collector()
    assert "Nothing was changed" in refusal(site)


@pytest.mark.slow
def test_a_newer_database_is_refused_untouched_even_under_an_older_marker(site):
    unpack(site)
    site.start_collector().collector.stop()
    with duckdb.connect(site.data / "fleetview.duckdb") as database:
        database.execute("UPDATE meta SET value = ? WHERE key = 'format'", [str(CURRENT + 1)])
    assert "newer than this release" in refusal(site)


def test_the_documented_sql_reads_an_archive(tmp_path, monkeypatch):
    extract("archive", tmp_path, "prerelease")
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/guides/archive.md").read_text()
    xids, hours = re.search(r"(?s)```sql(.*?);\n```", page)[1].split(";\n")
    with duckdb.connect() as reader:
        assert sorted(reader.execute(xids).fetchall()) == [("east", 31, 3), ("east", 119, 4)]
        assert ("east", "unavailable", pytest.approx(951 / 60)) in reader.execute(hours).fetchall()
