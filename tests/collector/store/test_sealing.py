import random
import tarfile

import pytest

from fleetview_collector.app import housekeeping
from fleetview_collector.store.samples import sealing
from fleetview_core.config.settings import RetentionSettings
from fleetview_core.model.facts import Reading
from fleetview_core.util.times import HOUR, MINUTE, SECOND, to_iso
from tests.rig.facts import START, gpus, readings, uuid, xid
from tests.rig.programs import eventually
from tests.rig.served import Served

EVERYTHING = "SELECT epoch_us(ts) AS at, gpu, temperature_celsius AS t, power_watts AS w FROM samples ORDER BY ALL"


def count(served):
    return served.client.query("SELECT count(*) AS n FROM samples")[0]["n"]


def temperatures(served, hours, points):
    period = {"since": to_iso(START), "until": to_iso(START + hours * HOUR)}
    found = served.client.series("gpu001", uuid(0), **period, points=points, metrics=["temperature_celsius"])
    return found["metrics"]["temperature_celsius"]["own"]


def raw_files(served):
    return sorted(path for path in served.data.glob("sealed/*/*.parquet") if "rollup" not in path.name)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_parts_and_repeats_merge_whenever_seals_and_restarts_fall(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(sealing, "ROWS_AT_ONCE", 40)
    chance = random.Random(seed)
    wanted = {
        (START + n * 10 * MINUTE, uuid(gpu)): (chance.randrange(90), chance.randrange(700))
        for n in range(40)
        for gpu in (0, 1)
    }
    parts = [Reading(gpu, at, {"temperature": t}) for (at, gpu), (t, _) in wanted.items()]
    parts += [Reading(gpu, at, {"power": w * 1000}) for (at, gpu), (_, w) in wanted.items()]
    parts += chance.sample(parts, 40)
    chance.shuffle(parts)
    with Served(tmp_path / "it's [a] folder*") as served:
        for start in range(0, len(parts), 50):
            served.send(interval=10 * MINUTE, readings=parts[start : start + 50])
            chance.choice([served.client.seal, served.client.seal, served.restart])()
        expected = [{"at": at, "gpu": gpu, "t": t, "w": w} for (at, gpu), (t, w) in sorted(wanted.items())]
        assert served.client.query(EVERYTHING) == expected
        assert served.client.seal()["readings"] == len(wanted)
        served.restart()
        assert (served.client.query(EVERYTHING), served.incidents(all=True)) == (expected, [])
        assert served.client.host("gpu001")["gpus"][0]["metrics"]["temperature_celsius"] == expected[-2]["t"]


def test_every_view_of_the_past_is_the_same_after_a_seal(served):
    served.send(
        gpus=gpus(2), readings=readings([0, 1], 0, 1800, temperature=40) + readings([0, 1], 3000, 3600, temperature=60)
    )

    def views():
        served.client.analyze()
        return (
            temperatures(served, 1, 7),
            temperatures(served, 1, 61),
            served.client.host("gpu001", at=to_iso(START + 55 * MINUTE)),
        )

    before = views()
    served.client.seal()
    assert views() == before
    assert before[0] == [40, 40, 40, None, None, 60, None]
    served.send(readings=readings([0, 1], 1800, 3000, clock_reasons=8))
    assert [one["cause"] for one in served.incidents(all=True)] == ["hw-slowdown"]


def test_a_metric_that_joins_the_long_charts_is_empty_in_older_rollups(served, monkeypatch):
    served.send(gpus=gpus(2), readings=readings([0, 1], 0, 3600, temperature=40))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(sealing, "ROLLED_UP", ("power",))
        served.client.seal()
    assert temperatures(served, 1, 7) == [None] * 7


def test_a_finished_hour_is_sealed_unasked(tmp_path, monkeypatch):
    monkeypatch.setattr(housekeeping, "ROUND_SECONDS", 0.1)
    monkeypatch.setattr(housekeeping, "QUIET", SECOND // 10)
    with Served(tmp_path) as served:
        served.send(readings=readings(0, 0, 100))
        eventually(lambda: raw_files(served))
        assert count(served) == 10


@pytest.mark.slow
def test_age_counts_from_arrival_and_takes_readings_but_not_rollups_or_history(tmp_path):
    with Served(tmp_path) as served:
        served.send(gpus=gpus(1), readings=readings(0, 0, 3600), events=[xid(5, 0, 119)])
        served.client.seal()
        served.client.seal()
        assert count(served) == 360
    with Served(tmp_path, retention=RetentionSettings(samples=1)) as served:
        eventually(lambda: served.client.seal() and count(served) == 0)
        served.restart()
        eventually(lambda: not raw_files(served))
        assert temperatures(served, 1, 7)[:6] == [50] * 6
        assert (len(served.client.events()), len(served.incidents())) == (1, 1)
        assert served.client.availability()["unavailable_seconds"] == 3595


@pytest.mark.slow
def test_the_disk_budget_takes_the_oldest_first_and_says_when_it_cannot_be_met(tmp_path):
    with Served(tmp_path) as served:
        for hour in range(3):
            served.send(readings=readings(0, hour * 3600, hour * 3600 + 100))
            served.client.seal()
    with Served(tmp_path, retention=RetentionSettings(disk_gib=1e-6)) as served:
        served.client.seal()
        assert (count(served), "retention.disk_gib" in served.client.status()["collector_errors"][0]) == (0, True)


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:4] + bytes(300) + data[304:], None])
@pytest.mark.slow
def test_a_damaged_file_is_named_and_set_aside_and_the_rest_answers(served, damage):
    for day in range(2):
        served.send(readings=readings(0, day * 86400, day * 86400 + 3000))
    served.client.seal()
    first = raw_files(served)[0]
    first.write_bytes(damage(first.read_bytes())) if damage else first.unlink()
    assert len(served.client.query(EVERYTHING)) == 300
    served.client.seal()
    assert first.name in served.client.status()["collector_errors"][0]
    served.send(readings=readings(0, 0, 3000))
    (served.data / "damaged" / first.name).unlink()
    served.client.seal()
    assert (count(served), served.client.status()["collector_errors"]) == (600, [])


@pytest.mark.slow
def test_a_backup_of_a_running_collector_restores_whole_and_a_torn_one_not_at_all(served, tmp_path):
    served.send(gpus=gpus(1), readings=readings(0, 0, 100), events=[xid(5, 0, 119)])
    served.client.seal()
    served.send(readings=readings(0, 100, 150))
    served.client.ack("gpu001", comment="kept")
    archive, copy = tmp_path / "backup.tar", tmp_path / "copy"
    assert served.command("backup", archive).exit_code == 0
    assert (archive.stat().st_mode & 0o777, "tokens/agent" in tarfile.TarFile(archive).getnames()) == (0o600, True)
    (tmp_path / "torn.tar").write_bytes(archive.read_bytes()[:-3000])
    assert "not a sound" in served.command("restore", tmp_path / "torn.tar", "--data", copy).output
    assert "not empty" in served.command("restore", archive, "--data", served.data).output
    assert served.command("restore", archive, "--data", copy).exit_code == 0
    with Served(copy) as restored:
        assert (restored.client.query(EVERYTHING), restored.incidents()) == (
            served.client.query(EVERYTHING),
            served.incidents(),
        )
        assert restored.token("agent") == served.token("agent")
