"""A data folder whose database is lost, damaged, or older than its sealed files."""

import shutil

import duckdb
import pytest

from fleetview import FleetviewError
from fleetview_core.config.settings import RetentionSettings
from fleetview_core.util.times import MINUTE, now
from tests.releases import questions
from tests.releases.sites import SampleSite, extract, recorded
from tests.releases.test_prerelease import assert_all_there
from tests.rig.fleets import send_host, xid_at
from tests.rig.programs import eventually
from tests.rig.served import Served

SAMPLES = "SELECT host, gpu, ts, cuda_available FROM samples ORDER BY ALL"


@pytest.fixture
def stopped(tmp_path):
    """Two hosts' sealed readings, in which CUDA has failed on one."""
    with Served(tmp_path / "data") as served:
        served.start = now() - 30 * MINUTE
        send_host(served, "a", 20, start=served.start, events=[xid_at(3, 0, 31, start=served.start)])
        send_host(served, "b", 20, start=served.start, fails=[(5, 10)])
        served.client.forget("a")
        served.client.seal()
        served.samples = served.client.query(SAMPLES)
    return served


def sealed(data):
    return {path.name: path.read_bytes() for path in data.rglob("*.parquet")}


def rebuild(served):
    done = served.command("collector", "--rebuild", "--data", served.data)
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 1000], ids=["missing", "empty", "garbled"])
@pytest.mark.slow
def test_a_lost_database_is_refused_and_rebuilt_from_the_sealed_files(stopped, content):
    database, files = stopped.data / "fleetview.duckdb", sealed(stopped.data)
    database.unlink() if content is None else database.write_bytes(content)
    with pytest.raises(FleetviewError, match="fleetview collector --rebuild"):
        stopped.__enter__()
    assert sealed(stopped.data) == files
    assert "2 hosts, 80 GPU readings" in rebuild(stopped)
    with stopped as served:
        assert served.client.query(SAMPLES) == served.samples
        assert [one["hosts"] for one in served.incidents(all=True, cause="cuda-unavailable")] == [["b"]]
        assert served.client.availability(hosts="b")["unavailable_seconds"] == 2 * 5 * 60
        assert [one["host"] for one in served.client.hosts()] == ["b"]
        send_host(served, "c", 2, start=served.start)
        assert len(served.client.query(SAMPLES)) == 84
    assert sealed(stopped.data).items() >= files.items()


@pytest.mark.slow
def test_files_that_the_database_does_not_know_are_moved_aside_and_taken_back(stopped, tmp_path):
    """As when a damaged log is removed: the database falls back to its last checkpoint."""
    database = stopped.data / "fleetview.duckdb"
    shutil.copy(database, tmp_path / "earlier")
    with stopped as served:
        send_host(served, "late", 20, start=served.start, gpus=1)
        served.client.seal()
        samples, files = served.client.query(SAMPLES), sealed(served.data)
    shutil.copy(tmp_path / "earlier", database)
    with stopped as served:
        # It must not be given the keys of the host that was lost.
        send_host(served, "later", 1, start=served.start, gpus=1)
        served.client.seal()
        eventually(lambda: "--rebuild" in str(served.client.status()["collector_errors"]))
    assert sealed(stopped.data).items() >= files.items()
    rebuild(stopped)
    with stopped as served:
        assert [row for row in served.client.query(SAMPLES) if row["host"] != "later"] == samples
        assert [one["code"] for one in served.client.events()] == [31]
        assert served.client.status()["collector_errors"] == []


@pytest.mark.slow
def test_an_unreadable_file_costs_only_itself_and_a_second_rebuild_changes_nothing(stopped):
    day = next(stopped.data.glob("sealed/*/*.parquet")).parent
    (day / f"{day.name}T0000-0-0123abcd.parquet").write_bytes(b"PAR1 cut short")
    assert "1 sealed file could not be read" in rebuild(stopped)
    assert "80 GPU readings" in rebuild(stopped)
    assert b"PAR1 cut short" in sealed(stopped.data).values()
    with stopped as served:
        assert served.client.query(SAMPLES) == served.samples


@pytest.mark.slow
@pytest.mark.parametrize("repeated", ["true", "gpu_key % 2 = 0"])
def test_readings_that_are_in_two_files_come_back_once(stopped, repeated):
    """As when the collector stopped between writing a file and listing it."""
    file = next(path for path in stopped.data.glob("sealed/*/*.parquet") if "rollup" not in path.name)
    copy = file.with_name(f"{file.stem.rpartition('-')[0]}-0123abcd.parquet")
    duckdb.execute(f"COPY (FROM '{file}' WHERE {repeated}) TO '{copy}'")
    rebuild(stopped)
    with stopped as served:
        assert served.client.query(SAMPLES) == served.samples


def test_a_rebuild_needs_history_and_a_stopped_collector(served, tmp_path):
    for folder, complaint in ((tmp_path / "none", "nothing to rebuild"), (served.data, "Another collector is using")):
        done = served.command("collector", "--rebuild", "--data", folder)
        assert done.exit_code == 1 and complaint in done.output


@pytest.mark.slow
def test_the_first_releases_files_are_rebuilt_even_without_their_names(tmp_path):
    served = Served(tmp_path, retention=RetentionSettings(samples=36500 * 86400))
    extract("data", tmp_path, "prerelease")
    with served:
        total = served.client.query("SELECT count(*) AS n FROM samples")
    shutil.rmtree(tmp_path / "sealed")
    extract("data", tmp_path, "prerelease")
    for path in tmp_path.glob("fleetview.duckdb*"):
        path.unlink()
    assert "they are on the hosts unnamed-N" in rebuild(served)
    with served:
        ((host, count),) = [
            row.values() for row in served.client.query("SELECT host, count(*) FROM samples GROUP BY 1")
        ]
        assert host == "unnamed-0" and 0 < count < total[0]["n"]
        assert served.client.status()["hosts"]["total"] == 0


@pytest.mark.slow
def test_a_damaged_log_names_the_rebuild_which_keeps_what_was_checkpointed(site):
    extract("data", site.data, "prerelease")
    site.environment["FLEETVIEW_RETENTION_SAMPLES"] = "36500d"
    site.start_collector().collector.stop()
    (site.data / "fleetview.duckdb.wal").write_bytes(bytes(range(256)) * 40)
    attempt = site.start("collector", "--data", site.data, "--listen", "127.0.0.1:0")
    attempt.wait_for("collector --rebuild|Listening on")
    attempt.stop()
    assert site.run("collector", "--rebuild", "--data", site.data).returncode == 0
    assert_all_there(site.start_collector())


@pytest.fixture
def sample(tmp_path):
    """The release's data folder, not yet opened."""
    with SampleSite(tmp_path) as site:
        extract("data", site.data)
        extract("archive", site.folder / "archive")
        yield site


def rebuild_without(site, *tables):
    """Small tables share their blocks, so a column that cannot be copied stands in for damage to just these."""
    with duckdb.connect(site.data / "fleetview.duckdb") as database:
        for table in tables:
            database.execute(f"ALTER TABLE {table} ADD COLUMN damage INTEGER")
    done = site.run("collector", "--rebuild", "--data", site.data)
    assert done.returncode == 0, done.stderr
    return done.stdout


def outline(incidents):
    return sorted((one["cause"], one["hosts"], one["state"], one["opened"]) for one in incidents)


@pytest.mark.slow
@pytest.mark.parametrize("also_lost", [(), ("anomaly_stretch", "span", "availability", "meta")])
def test_lost_incidents_are_found_again_without_any_new_reading(sample, also_lost):
    # A last start lets the detectors read everything.
    sample.start_collector().client.seal()
    sample.collector.stop()
    assert "The list of incidents" in rebuild_without(sample, "incident", *also_lost)
    found = sample.start_collector().client.incidents(all=True)
    assert ("straggler", ["big"], "open") in [one[:3] for one in outline(found)]
    assert outline(found) == outline(recorded("history")["GET incidents?all=true"]["items"])


@pytest.mark.slow
def test_an_undamaged_folder_of_the_release_loses_nothing_and_readings_are_counted_as_in_samples(sample):
    said = rebuild_without(sample)
    assert "Nothing was lost" in said and "fleetview import" not in said
    questions.assert_as_released(sample.start_collector())
    # The agent's heartbeats are stored beside them, and are not in the view.
    assert f" {sample.count('samples'):,} GPU readings" in said


@pytest.mark.slow
def test_a_partial_loss_is_told_in_plain_words_and_importing_again_mends_a_recording(sample):
    next(path for path in sample.data.glob("sealed/2026-02-27/*") if "rollup" not in path.name).write_bytes(b"PAR1")
    said = rebuild_without(sample, "reading", "snapshot", "action")
    for loss in (
        "Readings that were not sealed yet",
        "The newest reading that is left is from 2026-03-01 06:29",
        "The readings in 1 sealed file, taken between 2026-02-27 10:00 UTC and 2026-02-27 10:00 UTC",
        "The history of configuration",
        "acknowledgements",
        "run `fleetview import` on those files again",
    ):
        assert loss in said
    assert "snapshot" not in said and "Driver events" not in said
    assert sample.start_collector().count("samples WHERE host = 'recorded'") == 0
    questions.run_command(sample, "import recording.csv --host recorded")
    assert sample.count("samples WHERE host = 'recorded'") == 6
