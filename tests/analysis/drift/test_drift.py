"""Rows and incidents from configuration histories, with no collector."""

import random

import pytest

from fleetview_analysis.drift.detector import DriftTracker
from fleetview_analysis.drift.members import ComparedHost
from fleetview_analysis.drift.rows import judge
from fleetview_analysis.model.configuration import HostConfig
from fleetview_analysis.model.incidents import FLEET
from fleetview_core.config import baseline
from fleetview_core.schemas import drift
from fleetview_core.util.times import DAY, FOREVER, HOUR, MINUTE, to_iso
from tests.rig.facts import START, gpus, uuid

OLD, NEW = "550.90.07", "570.86.15"
CUDA = {OLD: "12.4", NEW: "12.8"}


class Fleet:
    def __init__(self, size=0, **described):
        self.notes, self.described = [], {}
        for number in range(size):
            self.add(f"h{number:02}", **described)

    def add(self, host, pool="train", model="H100", imported=False, at=0, driver=OLD):
        self.described[host] = (pool, imported, gpus(2, model))
        self.upgrade(host, at, driver)
        self.set(host, at, {"gpu.vbios": "96.00", "gpu.ecc_mode": "enabled", "gpu.ecc_mode_pending": "enabled"})
        self.set(host, at, {"gpu.power_limit": "700", "kernel.cmdline": "iommu=pt pci=realloc"})

    def set(self, host, at, values, which=(0, 1)):
        for key, value in values.items():
            for gpu in map(uuid, which) if key.startswith("gpu.") and key != "gpu.count" else [""]:
                self.notes.append((START + at, host, gpu, {key: value}))

    def upgrade(self, host, at, to=NEW):
        self.set(host, at, dict.fromkeys(["driver.version", "driver.installed_version", "gpu.gsp_firmware"], to))
        self.set(host, at, {"cuda.version": CUDA.get(to, "12.2")})

    def member(self, host, notes=None):
        config = HostConfig(host, *self.described[host])
        for at, name, gpu, values in sorted(self.notes if notes is None else notes, key=lambda note: note[0]):
            if name == host:
                config.note(gpu, at, values)
        return ComparedHost(config)

    def rows(self, at, declared="", since=None):
        members = [self.member(host) for host in self.described]
        return judge(members, baseline.parse(declared), START + at, START + at, since and START + since)

    def lines(self, at, declared=""):
        return drift.lines(self.rows(at, declared))

    def incidents(self, now, declared="", told=None):
        watch = DriftTracker(baseline.parse(declared))
        watch.update(map(self.member, self.described), told or {}, START + now)
        return sorted(watch.incidents(), key=lambda incident: incident.opened)


def brief(rows):
    return [(row["host"], row["key"], row["kind"], row["expected"], row["actual"]) for row in rows]


def test_unlike_hosts_and_unknown_keys_are_never_drift():
    fleet = Fleet(3)
    fleet.add("a100", model="A100", driver=NEW)
    fleet.add("infer", pool="infer", driver=NEW)
    fleet.add("nameless1", model=None, driver=NEW)
    fleet.add("nameless2", model=None)
    fleet.set("h00", 0, {"kernel.iommu": "passthrough", "fabric_manager.version": "unknown"})
    fleet.set("h01", 0, {"fabric_manager.version": OLD})
    assert (fleet.rows(DAY), fleet.incidents(DAY)) == ([], [])


def test_an_upgraded_host_is_one_line_and_one_incident_that_closes_when_mended():
    fleet = Fleet(4)
    fleet.upgrade("h02", HOUR)
    fleet.upgrade("h02", 3 * HOUR, OLD)
    assert fleet.rows(HOUR - 1) == fleet.rows(3 * HOUR) == []
    (line,) = fleet.lines(2 * HOUR)
    assert (line.hosts, line.also, line.since) == (["h02"], ["CUDA", "GSP firmware"], to_iso(START + HOUR))
    assert (line.lead["summary"], line.lead["previous"]) == (f"Driver is {NEW}; 3 of 4 peers have {OLD}", OLD)
    (incident,) = fleet.incidents(DAY)
    assert (incident.host, incident.opened, incident.closed) == ("h02", START + HOUR, START + 3 * HOUR)
    assert incident.severity == "warning" and not any(impact.critical for impact in incident.impacts)


def test_a_tie_is_a_split_that_blames_neither_side():
    fleet = Fleet(2)
    fleet.add("h02", driver=NEW)
    fleet.add("h03", driver=NEW)
    (line,) = fleet.lines(HOUR)
    assert (line.lead["kind"], line.lead["expected"]) == ("split", None)
    assert line.sides == {OLD: ["h00", "h01"], NEW: ["h02", "h03"]}
    assert [(one.host, len(one.hosts)) for one in fleet.incidents(HOUR)] == [(FLEET, 4)]


def test_a_value_that_fewer_than_half_have_is_no_majority():
    fleet = Fleet(2)
    for number in range(3):
        fleet.add(f"odd{number}", driver=f"535.{number}")
    assert {row["kind"] for row in fleet.rows(HOUR) if row["key"] == "driver.version"} == {"split"}


def test_one_odd_gpu_is_named_and_a_mixed_host_is_compared_model_by_model():
    fleet = Fleet(2)
    fleet.set("h01", HOUR, {"gpu.vbios": "96.01"}, which=[1])
    fleet.add("mixed")
    fleet.described["mixed"] = ("train", False, [gpus(2)[0], gpus(2, "T4")[1]])
    fleet.set("mixed", 0, {"gpu.vbios": "90.04"}, which=[1])
    (row,) = fleet.rows(DAY)
    assert (row["host"], row["gpus"], row["expected"]) == ("h01", [uuid(1)], "96.00")
    assert [incident.finding()["gpus"] for incident in fleet.incidents(DAY)] == [[uuid(1)]]


def test_a_rollout_is_one_line_on_both_sides_of_half_and_its_laggards_become_drift():
    fleet = Fleet(20)
    for number in range(18):
        fleet.set(f"h{number:02}", (number + 1) * HOUR - MINUTE, {"driver.version": "none"})
        fleet.upgrade(f"h{number:02}", (number + 1) * HOUR)
    for done in (3, 9, 10, 11, 18):
        (line,) = fleet.lines(done * HOUR)
        assert line.lead["summary"] == f"Driver {NEW} is rolling out: {done} of 20 hosts ({5 * done}%)"
        assert line.hosts == [f"h{number:02}" for number in range(done, 20)]
    assert [incident.closed for incident in fleet.incidents(18 * HOUR)] == [START + 3 * HOUR]
    (line,) = fleet.lines(3 * DAY)
    assert (line.lead["kind"], line.hosts) == ("peers", ["h18", "h19"])
    laggards = fleet.incidents(3 * DAY)[-1]
    assert (laggards.hosts, laggards.opened, laggards.closed) == (["h18", "h19"], START + 16 * HOUR + DAY, None)


def test_mending_strays_is_no_rollout():
    fleet = Fleet(10)
    for number in range(4):
        fleet.add(f"stray{number}", driver=NEW)
    for number in range(3):
        fleet.upgrade(f"stray{number}", DAY, OLD)
    assert [(line.lead["kind"], line.hosts) for line in fleet.lines(DAY + HOUR)] == [("peers", ["stray3"])]
    (incident,) = fleet.incidents(DAY + HOUR)
    assert (incident.opened, incident.finding()["hosts"]) == (START, ["stray3"])


def test_own_changes_are_listed_on_request_or_for_a_host_without_peers_and_are_no_drift():
    fleet = Fleet(3)
    fleet.add("lone", model="A100")
    for host in fleet.described:
        fleet.upgrade(host, DAY)
    assert {(row["host"], row["kind"]) for row in fleet.rows(2 * DAY)} == {("lone", "change")}
    assert fleet.rows(9 * DAY) == fleet.rows(9 * DAY, since=2 * DAY) == fleet.incidents(9 * DAY) == []
    changes = fleet.rows(9 * DAY, since=HOUR)
    assert ("h01", "driver.version", "change", OLD, NEW) in brief(changes)
    assert not any(map(drift.is_drift, changes))


def test_what_jobs_toggle_is_listed_and_never_an_incident():
    fleet = Fleet(9)
    for host in ("h00", "h01", "h02"):
        fleet.set(host, HOUR, {"gpu.power_limit": "500"})
    assert {row["kind"] for row in fleet.rows(2 * HOUR)} == {"peers"}
    assert fleet.incidents(9 * DAY) == fleet.incidents(9 * DAY, "gpu.power_limit = 700") == []


@pytest.mark.parametrize(
    ("values", "key", "said"),
    [
        ({"driver.installed_version": NEW}, "driver.installed_version", f"{NEW} is installed but not loaded"),
        ({"gpu.ecc_mode_pending": "disabled"}, "gpu.ecc_mode_pending", "will be disabled"),
        ({"gpu.mig_mode": "disabled", "gpu.mig_mode_pending": "enabled"}, "gpu.mig_mode_pending", "will be enabled"),
        ({"kernel.next": "6.9.0", "kernel.next_module": "missing"}, "kernel.next_module", "6.9.0, has no NVIDIA"),
        ({"fabric_manager.version": NEW}, "fabric_manager.version", "will not start"),
    ],
)
def test_trouble_to_come_shows_at_once_on_a_uniform_fleet_and_pages_once_it_lasts(values, key, said):
    fleet = Fleet(3)
    for host in fleet.described:
        fleet.set(host, HOUR, values)
    (line,) = fleet.lines(HOUR)
    assert (line.lead["key"], line.lead["kind"], line.lead["risk"], len(line.hosts)) == (key, "pending", "high", 3)
    assert said in line.lead["summary"]
    assert fleet.incidents(HOUR + MINUTE) == []
    assert [incident.opened for incident in fleet.incidents(2 * HOUR)] == [START + HOUR]
    assert fleet.rows(2 * HOUR, f'ignore = ["{key}"]') == fleet.incidents(2 * HOUR, f'ignore = ["{key}"]') == []


def test_what_another_incident_says_is_not_said_again():
    fleet = Fleet(3)
    for host in fleet.described:
        fleet.set(host, 0, {"fabric_manager.version": OLD})
    fleet.set("h00", HOUR, {"driver.installed_version": NEW, "fabric_manager.version": NEW})
    fleet.set("h01", HOUR, {"driver.version": "none"})
    told = {"h00": [("driver-library-mismatch", START + HOUR + MINUTE, FOREVER)]}
    assert fleet.incidents(DAY, told=told) == []
    assert [row["kind"] for row in fleet.rows(DAY)] == ["pending", "pending", "peers"]


def test_a_baseline_outranks_the_majority_and_speaks_for_what_follows_the_driver():
    fleet = Fleet(3)
    fleet.upgrade("h00", HOUR)
    assert fleet.rows(DAY, 'driver.version = ">=550, <=570"') == []
    assert brief(fleet.rows(DAY, 'driver.version = ">=570"')) == [
        (host, "driver.version", "baseline", ">=570", OLD) for host in ("h01", "h02")
    ]
    assert fleet.rows(DAY, 'hosts.h00.ignore = ["driver.*"]') == []


def test_a_command_line_is_told_by_the_arguments_that_differ():
    fleet = Fleet(3)
    fleet.set("h00", HOUR, {"kernel.cmdline": "pci=realloc"})
    assert fleet.rows(DAY)[0]["summary"] == "Kernel command line: lacks iommu=pt, unlike 2 of 3 peers"


def test_the_first_hosts_to_report_are_no_majority():
    fleet = Fleet()
    fleet.add("odd", driver=NEW, imported=True)
    for number in range(1, 4):
        fleet.add(f"h{number}", at=number * DAY, imported=True)
    assert [(one.host, one.closed, one.imported) for one in fleet.incidents(900 * DAY)] == [("odd", None, True)]


@pytest.mark.parametrize("seed", range(15))
def test_data_in_any_order_gives_the_incidents_of_one_pass(seed):
    chance, fleet = random.Random(seed), Fleet()
    for number in range(chance.randint(2, 8)):
        fleet.add(f"h{number}", at=chance.choice([0, 0, MINUTE, DAY]))
    for _ in range(20):
        host, at = chance.choice(list(fleet.described)), chance.randrange(1, 200) * 30 * MINUTE
        if chance.random() < 0.6:
            fleet.upgrade(host, at, chance.choice([OLD, NEW, NEW, "535.1"]))
        else:
            change = chance.choice(
                [{"gpu.vbios": "97"}, {"gpu.ecc_mode_pending": "disabled"}, {"gpu.count": str(at % 7)}]
            )
            fleet.set(host, at, change, which=chance.choice([[0], [0, 1]]))
    # One value for each key and instant, or their order would be the data's own.
    fleet.notes = list(
        {(at, host, gpu, *values): (at, host, gpu, values) for at, host, gpu, values in fleet.notes}.values()
    )
    declared = chance.choice(["", 'hosts.h0."driver.version" = "550.*"'])
    watch, members, arrived, now = DriftTracker(baseline.parse(declared)), {}, [], 0
    for note in sorted(fleet.notes, key=lambda note: note[0] + chance.choice([0, 0, 0, DAY])):
        arrived.append(note)
        members[note[1]], now = fleet.member(note[1], arrived), max(now, note[0])
        watch.update(members.values(), {}, now)
    watch.update(members.values(), {}, START + 9 * DAY)
    assert sorted(map(repr, watch.incidents())) == sorted(map(repr, fleet.incidents(9 * DAY, declared)))
    assert watch.update(members.values(), {}, START + 10 * DAY) == FOREVER
