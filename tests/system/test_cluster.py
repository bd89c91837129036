"""Collectors that archive to SeaweedFS, read by a Dask scheduler with two workers."""

import asyncio
import json
import os
import secrets
import signal
from pathlib import Path

import pytest

from bench import archive as benchmark
from fleetview_collector.archive.bucket import Bucket
from fleetview_core.util.times import DAY, HOUR
from tests.faults.sites import FaultSite
from tests.rig import multi_site
from tests.rig.dask_cluster import DaskCluster
from tests.rig.facts import START, gpus, readings, xid
from tests.rig.multi_site import FLAGS, ask, run
from tests.rig.programs import Site, children, eventually
from tests.system.seaweed import BUCKET, Seaweed

pytestmark = pytest.mark.system

DAYS = 150
QUESTIONS = (
    ("availability", "--by", "host", *FLAGS),
    ("events",),
    ("events", "--group-by", "driver", *FLAGS),
    ("drift",),
    ("analyze",),
    ("report", *FLAGS),
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("store") / "weed")
    try:
        yield server
    finally:
        server.kill()


@pytest.fixture
def url(store, monkeypatch):
    store.start()
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


def local_workers(pid):
    return [child for child in children(pid) if b"spawn_main" in Path(f"/proc/{child}/cmdline").read_bytes()]


def answers(*flags):
    found = [ask(*question, *flags) for question in QUESTIONS]
    del found[-1]["generated"]
    return found


def test_the_cluster_answers_as_local_processes_and_the_collectors_do(url, tmp_path):
    with FaultSite(tmp_path / "east") as east, FaultSite(tmp_path / "west") as west:
        for name, site in (("east", east), ("west", west)):
            multi_site.fill(site.start_collector("--archive", url, "--site", name), name)
            assert site.json("archive", "sync")["files_waiting"] == 0
        with DaskCluster(tmp_path / "dask", east.environment) as cluster:
            on_dask = ("--archive", url, "--scheduler", cluster.address)
            multi_site.check_against_collectors({"east": east.client, "west": west.client}, *on_dask)
            east.collector.stop()
            west.collector.stop()
            assert answers(*on_dask) == answers("--archive", url)
            # Both did some of the work.
            assert all(cluster.client.run(lambda dask_worker: dask_worker.state.executed_count).values())


def test_killing_a_worker_changes_no_result(url, tmp_path):
    with Site(tmp_path / "east") as site:
        benchmark.fill(site.data, gpus=960, hours=2)
        site.start_collector("--archive", url, "--site", "east").client.archive_sync()
        site.collector.stop()
        expected = site.json("analyze", "--archive", url)
        assert expected["readings"] == 960 * 720

        def result(program):
            assert program.process.wait(600) == 0, program.output
            return json.loads(program.output)

        with DaskCluster(tmp_path / "dask", site.environment) as cluster:
            asking = site.start("analyze", "--archive", url, "--scheduler", cluster.address, "--json")
            eventually(cluster.busy_workers, timeout=120)[0].process.kill()
            assert result(asking) == expected
            asking = site.start("analyze", "--archive", url, "--scheduler", cluster.address)
            eventually(cluster.busy_workers, timeout=120)
            cluster.scheduler.process.kill()
            assert (asking.process.wait(600), "Error: The Dask" in asking.output) == (1, True)
        asking = site.start("analyze", "--archive", url, "--json")
        os.kill(eventually(lambda: local_workers(asking.process.pid), timeout=120)[0], signal.SIGKILL)
        assert result(asking) == expected


def test_killing_the_store_in_mid_upload_shows_no_half_update_and_loses_nothing(url, store, tmp_path):
    def seen():
        return ask("analyze", "--archive", url)["readings"], [one["code"] for one in ask("events", "--archive", url)]

    def files():
        return len(asyncio.run(Bucket(url).paths("v1/samples")))

    with FaultSite(tmp_path / "east") as site:
        flags = ("--archive", url, "--site", "east")
        site.start_collector(*flags).send(gpus=gpus(2), readings=readings([0, 1], 0, 100), events=[xid(5, 0, 31)])
        site.client.archive_sync()
        assert seen() == (20, [31])
        for day in range(1, DAYS + 1):
            site.send(readings=readings([0, 1], 0, 100, start=START + day * DAY))
        site.send(events=[xid(9000, 0, 13)])
        site.client.seal()
        eventually(lambda: files() > 3, timeout=120, step=0.01)
        store.kill()
        eventually(lambda: site.client.status()["collector_errors"], timeout=180)
        # The outage delays nothing else.
        site.send(events=[xid(9500, 1, 79)])
        site.client.analyze()
        assert "gpu-lost" in [one["cause"] for one in site.client.incidents(all=True)]
        assert "Cannot use the archive" in site.run("archive", "sync").stderr
        site.collector.stop(signal.SIGKILL)
        store.start()
        assert 3 < files() < DAYS + 1
        assert seen() == (20, [31])
        site.start_collector(*flags)
        eventually(lambda: site.run("archive", "sync").returncode == 0, timeout=300)
        assert (files(), seen()) == (DAYS + 1, (20 * (DAYS + 1), [31, 13, 79]))
        assert site.client.status()["collector_errors"] == []


def test_a_workers_memory_stays_flat_as_history_grows_tenfold(url, tmp_path):
    with Site(tmp_path / "east") as site:
        start = benchmark.fill(site.data, gpus=192, hours=40)
        site.start_collector("--archive", url, "--site", "east").client.archive_sync()
        site.collector.stop()
        short, long = (benchmark.reading(site, url, start + hours * HOUR) for hours in (4, 40))
    assert long["readings"] == 10 * short["readings"] == 192 * 360 * 40
    # Holding them all would take 440 MiB more.
    assert long["worker_peak_mib"] < short["worker_peak_mib"] + 100


def test_wrong_keys_a_wrong_bucket_and_no_scheduler_are_named(url, tmp_path, monkeypatch):
    assert "no such bucket" in run("events", "--archive", "s3://elsewhere/x").output
    with Site(tmp_path) as site:
        site.start_collector("--archive", url, "--site", "east").client.archive_sync()
        for address, said in (
            ("tcp://127.0.0.1:1", "No Dask scheduler answers"),
            (site.url.replace("http", "tcp"), "No Dask scheduler answers"),
            (site.url, "is not a Dask scheduler's address"),
        ):
            assert said in site.run("drift", "--archive", url, "--scheduler", address).stderr
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    denied = run("events", "--archive", url).output
    assert "access is denied" in denied and "wrong-secret" not in denied
