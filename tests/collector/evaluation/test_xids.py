import json

import pytest

from fleetview import FleetviewError
from fleetview_core.model.facts import Gpu, Reading
from fleetview_core.util.times import MINUTE
from tests.rig.facts import pci
from tests.rig.fleets import H100, at, between, card, milestone, period_of, running, send_host, xid_at

DAY = 1440


def crash(minute, gpu, pid, name="python", code=31):
    return xid_at(minute, gpu, code, f"pid={pid}, name={name}, Ch 00000008")


def offenders(served):
    return served.incidents(all=True, cause="repeat-offender")


@pytest.mark.slow
def test_a_fault_that_returns_after_a_reboot_escalates_until_it_stays_away(served):
    send_host(served, "a", 100, events=[xid_at(10, 1, 119), xid_at(15, 1, 119), milestone(30)])
    assert offenders(served) == []
    send_host(served, "a", 200, since=100, events=[xid_at(120, 1, 119), milestone(150)])
    (found,) = offenders(served)
    assert (found["severity"], found["owner"], found["gpus"]) == ("critical", "hardware", [card("a", 1)])
    assert period_of(found) == (120, None)
    assert served.client.availability(**between(150, 200))["availability"] == 1
    send_host(served, "a", 9 * DAY, since=200, step=60)
    assert [(one["id"], period_of(one)) for one in offenders(served)] == [(found["id"], (120, 150 + 7 * DAY))]


def test_other_gpus_other_faults_and_jobs_bugs_do_not_escalate(served):
    events = [xid_at(10, 0, 119), milestone(20), xid_at(40, 1, 119), milestone(50), xid_at(70, 0, 48), milestone(80)]
    events += [crash(90, 0, 1), milestone(130), crash(140, 0, 2)]
    send_host(served, "a", 200, events=events)
    assert offenders(served) == []


def test_an_imported_log_shows_a_repeat_offender(served):
    line = "Mar  1 {} node7 kernel: NVRM: Xid (PCI:0000:3b:00): 79, pid=1, name=x, GPU has fallen off the bus.\n"
    boot = "Mar  1 03:00:00 node7 kernel: Linux version 6.8.0-51-generic (builder@example)\n"
    served.command("import", "-", input=line.format("02:00:00") + boot + line.format("05:00:00"))
    assert [(one["hosts"], one["imported"], one["state"]) for one in offenders(served)] == [(["node7"], True, "open")]


@pytest.mark.parametrize(
    ("users", "on_sibling", "blamed"), [("abc", False, True), ("aaa", False, False), ("abc", True, False)]
)
def test_one_xid_on_one_gpu_in_unrelated_jobs_points_at_the_hardware(served, users, on_sibling, blamed):
    gpus = (0, 1) if on_sibling else (0,)
    events = [crash(60 * n + 10, gpu, 100 + n) for n in range(3) for gpu in gpus]
    send_host(served, "a", 200, events=events)
    assert offenders(served) == []
    jobs = [running(60 * n, "a", gpu, 100 + n, f"90{n}", user) for n, user in enumerate(users) for gpu in gpus]
    served.send("a", snapshots=jobs)
    found = [(one["severity"], one["owner"], one["gpus"]) for one in offenders(served)]
    assert found == [("warning", "hardware", [card("a", 0)])] * blamed
    assert served.client.events()[0]["job"] == "job 900"


def test_one_xid_on_many_gpus_in_one_job_points_at_the_job(served):
    for host in "abcd":
        jobs = [running(0, host, gpu, 7, "4242", "vision") for gpu in (0, 1)]
        send_host(served, host, 20, snapshots=jobs, events=[crash(10, 0, 7), crash(10, 1, 7)])
    parent, *children = served.incidents()
    assert (parent["cause"], parent["owner"], parent["hosts"]) == ("application-bug", "application", list("abcd"))
    assert "job 4242" in parent["summary"]
    assert [child["parent"] for child in children] == [parent["id"]] * 4
    assert [problem["summary"] for problem in served.client.status()["problems"]] == [parent["summary"]]
    for host in "abcd":
        send_host(served, host, 60, since=20)
    assert served.incidents() == []


def test_an_xid_that_follows_an_upgrade_is_named_and_rated_by_driver(served):
    for number in range(11):
        drivers = [(0, "570.86"), *[(720, "580.95")] * (number < 4)]
        events = [crash(800 + 30 * number, 0, number, f"app{number}")] * (number < 4)
        send_host(served, f"h{number}", DAY, step=60, drivers=drivers, events=events)
    # The last one's readings come a round after its configuration.
    send_host(served, "h11", 0, drivers=[(0, "570.86")])
    served.client.analyze()
    send_host(served, "h11", DAY, step=60)
    (rise,) = served.incidents(cause="xid-rise")
    assert rise["summary"].startswith("4 of 4 hosts on driver 580.95 logged Xid 31; 0 of 8 on 570.86; the upgrade was")
    rates = served.client.xids(by="driver", **between(0, DAY))
    assert [(r["group"], r["occurrences"], r["gpu_days"], r["per_1000_gpu_days"]) for r in rates] == [
        ("580.95", 4, 4, 1000),
        ("570.86", 0, 20, 0),
    ]
    assert "4 of 4 hosts on driver 580.95" in served.command("events", "--group-by", "code").output


def test_a_storm_is_one_occurrence(served):
    send_host(served, "a", 60, events=[xid_at(minute, 0, 13, count=500) for minute in (1, 2, 3, 40)])
    served.client.analyze()
    assert [(rate["occurrences"], rate["lines"], rate["contrast"]) for rate in served.client.xids()] == [
        (2, 2000, None)
    ]


@pytest.mark.slow
def test_the_first_fault_is_on_top_however_loud_the_others_are(served):
    for number in range(1, 9):
        events = [xid_at(12.1, gpu, 45, count=9000) for gpu in (0, 1)] + [xid_at(2, 0, 13)] * (number == 2)
        events += [xid_at(12, 1, 79, "pid=7, name=python, GPU has fallen off the bus.")] * (number == 5)
        jobs = [running(0, f"gpu{number}", 1, 7, "4242", "vision")]
        send_host(served, f"gpu{number}", 13, events=events, snapshots=jobs)
    slowed = [Reading(card("gpu3", 0), at(minute), {"clock_reasons": 0x88}) for minute in range(5, 13)]
    served.send("gpu3", interval=MINUTE, readings=slowed)
    assert served.incidents(cause="hw-slowdown")
    period = between(0, 20)
    text = served.command(
        "events", "--hosts", "gpu[1-8]", "--since", period["since"], "--until", period["until"]
    ).output
    assert text.splitlines()[1].startswith("✖ gpu-lost  gpu5")
    assert "job 4242 (vision)" in text
    (fallout,) = [line for line in text.splitlines() if "Xid 45" in line]
    assert ("gpu[1-8]" in fallout, "×144,000" in fallout) == (True, True)


@pytest.mark.slow
def test_a_cards_history_follows_it_between_hosts(served):
    moved, serial = card("a", 0), "1654922006536"
    for host, first, gpu in (("a", 0, 0), ("b", 100, 1)):
        values = [Reading(moved, at(first + minute), {"remapped_uncorrected": 1 + gpu}) for minute in range(50)]
        described = Gpu(moved, H100, pci(gpu), gpu, serial, at(first))
        served.send(host, interval=MINUTE, gpus=[described], readings=values, events=[xid_at(first + 5, gpu, 48)])
    served.client.analyze()
    found = json.loads(served.command("gpu", moved, "--json").output)
    assert (found["serial"], [place["host"] for place in found["placements"]]) == (serial, ["a", "b"])
    assert [one["hosts"] for one in found["incidents"] if one["cause"] == "gpu-memory-fault"] == [["a"], ["b"]]
    assert ([event["host"] for event in found["events"]], found["metrics"]["remapped_rows_uncorrected"]) == (
        ["a", "b"],
        2,
    )
    assert {served.client.gpu(name)["gpu"] for name in (serial, "b:1", moved[:10], f"a:{pci(0)}")} == {moved}
    text = served.command("gpu", serial, "--history").output
    assert (serial in text, text.count("NVRM: Xid")) == (True, 2)
    served.client.seal()
    served.send("b", interval=MINUTE, readings=[Reading(moved, at(150 + n), {"nvml_error": 15}) for n in range(30)])
    served.client.analyze()
    assert served.client.gpu(moved)["last_answer"]["metrics"] == {"remapped_rows_uncorrected": 2}
    assert "Counters when it last answered, 2026-03-01T02:29:00Z" in served.command("gpu", serial).output


def test_a_shared_or_masked_serial_joins_nothing(served):
    served.send("k80", gpus=[Gpu(card("k80", n), "Tesla K80", pci(n), n, "0324217055639", 1) for n in (0, 1)])
    served.send("masked", gpus=[Gpu("0", serial="0000000000000", at=1)])
    assert len(served.client.gpu("k80:0")["placements"]) == 1
    with pytest.raises(FleetviewError, match="several GPUs"):
        served.client.gpu("0324217055639")
    with pytest.raises(FleetviewError, match="No GPU is known"):
        served.client.gpu("0000000000000")


@pytest.mark.slow
def test_hosts_that_fail_together_are_no_offenders_in_whatever_order_they_report(served):
    for host in "abcd":
        events = [xid_at(10, 0, 119), milestone(20), xid_at(100, 0, 119), milestone(110)]
        send_host(served, host, 120, events=events)
        served.client.analyze()
    assert (offenders(served), len(served.incidents(all=True, cause="availability-drop"))) == ([], 2)


def test_five_jobs_that_all_run_as_root_point_at_the_hardware(served):
    jobs = [running(60 * n, "a", 0, n + 1, f"90{n}", "root") for n in range(5)]
    send_host(served, "a", 300, snapshots=jobs, events=[crash(60 * n + 10, 0, n + 1) for n in range(5)])
    assert [period_of(one) for one in offenders(served)] == [(250, None)]


def test_other_users_programs_of_one_name_are_not_one_job(served):
    for host in "abc":
        send_host(served, host, 20, snapshots=[running(0, host, 0, 7, "", f"user-{host}")], events=[crash(10, 0, 7)])
    assert [one["children"] for one in served.incidents()] == [[]] * 3


def test_a_fault_that_is_back_minutes_after_the_reboot_is_a_new_one(served):
    send_host(served, "a", 20, events=[xid_at(10, 1, 119), milestone(11.5), xid_at(13, 1, 119)])
    assert [period_of(one) for one in offenders(served)] == [(13, None)]
