"""From what agents send to what the operator reads."""

import json

import pytest

from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.config.settings import CollectorSettings
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR
from tests.rig import served as rig
from tests.rig.facts import START, gpus, heartbeats, uuid
from tests.rig.fleets import send_host

OLD, NEW = "550.90.07", "570.86.15"


def report(served, host, at=START, driver=OLD, pool="train", **more):
    config = {"driver.version": driver, "driver.installed_version": driver, "os.name": "Test Linux"} | more
    cards = [Snapshot(Topic.CONFIG, uuid(gpu), at, {"gpu.gsp_firmware": driver}) for gpu in range(2)]
    served.send(host, pool=pool, gpus=gpus(2), snapshots=[Snapshot(Topic.CONFIG, "", at, config), *cards])


def fleet(served, size=3):
    for number in range(1, size + 1):
        report(served, f"gpu{number}")


def drift_incidents(served):
    return [(one["id"], one["state"], one["hosts"]) for one in served.incidents(all=True, cause="config-drift")]


@pytest.fixture
def declared(tmp_path, monkeypatch):
    """A collector whose baseline is a file, and that file."""
    file = tmp_path / "baseline.toml"
    file.write_text("# Nothing yet.")
    monkeypatch.setattr(rig, "CollectorSettings", lambda *given: CollectorSettings(*given, baseline=str(file)))
    with rig.Served(tmp_path / "data") as served:
        yield served, file


def test_drift_is_found_shown_and_closed_and_keeps_its_id(served):
    assert served.command("drift", "--check").exit_code == 3
    assert served.command("drift", "--json").stdout == "[]\n"
    fleet(served)
    clean = served.command("drift", "--check")
    assert (clean.exit_code, clean.output) == (0, "● No drift on 3 hosts\n")
    report(served, "gpu2", START + HOUR, NEW, **{"os.name": "[red]Evil\x1b[2J"})
    shown = served.command("drift", "--check", "--group-by", "pool")
    assert shown.exit_code == 1 and max(map(len, shown.output.splitlines())) <= 80
    assert f"Driver is {NEW}; 2 of 3 peers have {OLD}" in shown.output and "Pool train" in shown.output
    assert "[red]Evil\\x1b[2J" in shown.output
    first = json.loads(served.command("drift", "--json", "--hosts", "gpu2").stdout)[0]
    assert [first[name] for name in ("host", "key", "expected", "actual", "since")] == [
        "gpu2",
        "driver.version",
        OLD,
        NEW,
        times.to_iso(START + HOUR),
    ]
    assert [
        served.command("drift", "--check", "--hosts", hosts).exit_code for hosts in ("gpu1", "gpu9", "gpu[3-4]")
    ] == [0, 3, 3]
    ((incident, *rest),) = drift_incidents(served)
    assert rest == ["open", ["gpu2"]]
    served.restart()
    report(served, "gpu2", START + 2 * HOUR)
    assert drift_incidents(served) == [(incident, "closed", ["gpu2"])]


def test_late_data_disproves_an_incident_and_a_move_to_another_pool_closes_one(served):
    fleet(served)
    report(served, "gpu1", START + HOUR, NEW)
    assert len(drift_incidents(served)) == 1
    for host in ("gpu2", "gpu3"):
        report(served, host, START + HOUR, NEW)
    assert drift_incidents(served) == []
    assert served.command("drift", "--check", "--since", "2026-03-01").exit_code == 0
    report(served, "gpu3", START + 2 * DAY)
    ((incident, *_),) = drift_incidents(served)
    report(served, "gpu3", START + 3 * DAY, pool="old")
    assert drift_incidents(served) == [(incident, "closed", ["gpu3"])]


def test_a_host_long_gone_has_no_drift(served):
    fleet(served)
    report(served, "gpu3", START + HOUR, NEW)
    for host in ("gpu1", "gpu3"):
        served.send(host, readings=heartbeats(0, 10, start=START + HOUR))
    served.send("gpu1", readings=heartbeats(0, 10, start=START + 30 * DAY))
    assert served.client.drift() == []
    assert [state for _, state, _ in drift_incidents(served)] == ["closed"]


def test_a_mismatch_is_one_incident_and_still_a_row(served):
    report(served, "gpu1", **{"driver.installed_version": NEW})
    assert len(drift_incidents(served)) == 1
    served.send("gpu1", readings=heartbeats(0, 30, state=DriverState.MISMATCH))
    assert drift_incidents(served) == []
    assert [row["kind"] for row in served.client.drift()] == ["pending"]


def test_the_collectors_baseline_is_read_again_and_a_broken_one_loses_nothing(declared):
    served, file = declared
    fleet(served)
    assert drift_incidents(served) == []
    file.write_text('driver.version = ">=570"')
    ((incident, *rest),) = drift_incidents(served)
    assert rest == ["open", ["gpu1", "gpu2", "gpu3"]]
    file.write_text('driver.version = ">=570')
    assert "not valid TOML" in served.client.analyze()["errors"][0]
    assert served.command("drift", "--check").exit_code == 3
    file.write_text("")
    assert "it is empty" in served.client.analyze()["errors"][0]
    assert drift_incidents(served)[0][:2] == (incident, "open")
    file.write_text('driver.version = ">=550"')
    assert served.client.analyze()["errors"] == []
    served.restart()
    assert [one[:2] for one in drift_incidents(served)] == [(incident, "closed")]


def test_a_written_baseline_suits_its_host_and_holds_the_others_to_it(served, tmp_path):
    fleet(served)
    report(served, "gpu1", START + HOUR, NEW, **{"driver.installed_version": "580.1"})
    report(served, "other", pool="infer")
    file, written = tmp_path / "baseline.toml", served.command("baseline", "gpu1")
    assert "may not be a good host" in written.stderr
    file.write_text(written.stdout + served.command("baseline", "other").stdout)
    rows = json.loads(served.command("drift", "--json", "--baseline", file).stdout)
    assert {(row["host"], row["kind"]) for row in rows} == {("gpu2", "baseline"), ("gpu3", "baseline")}
    for text, said in (
        ('pool.trian."os.name" = "x"', "would check nothing"),
        ("", "declares nothing"),
        ("a = 1", "unknown key a"),
    ):
        file.write_text(text)
        refused = served.command("drift", "--check", "--baseline", file)
        assert (refused.exit_code, said in refused.stderr) == (3, True)


def test_diff_of_two_hosts_and_of_one_over_time(served):
    fleet(served, 2)
    assert served.command("diff", "gpu1", "gpu2").output == "No differences.\n"
    report(served, "gpu2", times.now() - HOUR, NEW, **{"kernel.iommu": "passthrough"})
    changed = [(key, OLD, NEW) for key in ("driver.version", "driver.installed_version", "gpu.gsp_firmware")]

    def differences(*arguments):
        return [
            (one["key"], one["a"], one["b"]) for one in json.loads(served.command("diff", *arguments, "--json").stdout)
        ]

    assert differences("gpu1", "gpu2") == [*changed, ("kernel.iommu", None, "passthrough")]
    assert (differences("gpu2", "--since", "2d"), differences("gpu2", "--since", "5m")) == (changed, [])
    assert "Not reported by gpu1: kernel.iommu" in served.command("diff", "gpu1", "gpu2").output
    assert "Did you mean gpu" in served.command("diff", "gpu1", "gpu22").output
    assert served.command("diff", "gpu1").exit_code == 2


def test_imported_captures_count_whatever_their_age(served, tmp_path):
    for host, driver in (("a", OLD), ("b", OLD), ("c", NEW)):
        file = tmp_path / f"{host}.csv"
        file.write_text(
            f"timestamp, index, name, driver_version, temperature.gpu\n2021/01/01 00:00:00, 0, Tesla T4, {driver}, 40\n"
        )
        assert served.command("import", file, "--host", host, "--pool", "p").exit_code == 0
    assert [(row["host"], row["expected"], row["imported"]) for row in served.client.drift()] == [("c", OLD, True)]
    assert [(one["hosts"], one["imported"]) for one in served.incidents()] == [(["c"], True)]


def test_drift_since_tells_of_an_upgrade_that_was_rolled_back(served):
    drivers = [(0, "570.86"), (60, "580.95"), (90, "570.86")]
    send_host(served, "a", 121, start=times.now() - 2 * HOUR, drivers=drivers)
    assert [row["summary"] for row in served.client.drift(since="100m")] == [
        "Driver went to 580.95, and then back to 570.86"
    ]
    assert served.client.drift(since="20m") == []
