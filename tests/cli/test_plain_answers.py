"""Answers that an operator would act on, and that must not mislead."""

import json

import pytest

from fleetview_core.model.facts import Reading, Snapshot, Topic
from fleetview_core.model.software import Container, ContainerReport, body_of
from fleetview_core.util import times
from fleetview_core.util.times import DAY, HOUR, MINUTE, now
from fleetview_tui.render import history
from fleetview_tui.widgets.pager import laid_out
from tests.rig.facts import gpus, readings, uuid, verdict, xid
from tests.rig.fleets import between, card, send_host, xid_at

TICKET = """\
{time} filed kernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.54.03  Tue Jun  6 22:20:39 UTC 2023
{time} filed kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
"""


def listed(served, *terms):
    return [one["host"] for one in json.loads(served.command("hosts", *terms, "--json").stdout)]


def test_a_refused_resolve_leaves_the_incident_as_it_was(served):
    start = now() - 5 * MINUTE
    values = readings(0, 0, 100, start=start, remap_failed=0) + readings(0, 100, 310, start=start, remap_failed=1)
    served.send(gpus=gpus(1), readings=values, events=[xid(100, 0, 64, start=start)])
    (before,) = served.incidents()
    steps = served.client.incident(before["id"])["timeline"]
    assert served.command("resolve", before["id"]).exit_code == 1
    assert served.incidents() == [before] and before["codes"] == [64]
    assert served.client.incident(before["id"])["timeline"] == steps
    assert served.client.query("FROM actions") == []


def test_an_answer_about_a_period_says_how_much_of_it_was_observed(served):
    send_host(served, "a", 61, start=now() - HOUR, drivers=[(0, "570.86")])
    served.client.analyze()
    nothing = served.command("events", "--since", "3d", "--until", "2d").output
    assert nothing == "No data. No live host was observed in this period.\n"
    for command in (
        ["events"],
        ["events", "--group-by", "code"],
        ["incidents"],
        ["drift"],
        ["diff", "a"],
        ["host", "a"],
    ):
        assert "observed for 25% of this period" in served.command(*command, "--since", "4h").stdout, command
    for command in (["availability"], ["report", "xid"], ["report", "availability"]):
        assert "observed for 25%" in " ".join(served.command(*command, "--since", "4h").stdout.split()), command
    as_json = served.command("events", "--since", "4h", "--json")
    assert (json.loads(as_json.stdout), "25%" in as_json.stderr) == ([], True)
    assert served.client.availability(since="4h")["observed"] == pytest.approx(0.25, abs=0.005)


def test_hosts_to_drain_are_those_that_the_filter_lists(served):
    start = now() - 5 * MINUTE
    revoked = body_of(ContainerReport([Container("c1", "train", "docker", access="revoked", gpus=[card("box", 0)])]))
    for host, code in (("lost", 79), ("hung", 119), ("bug", 31)):
        send_host(served, host, 6, start=start, events=[xid_at(5, 0, code, start=start)])
    send_host(served, "box", 6, start=start, snapshots=[Snapshot(Topic.CONTAINERS, "", start, revoked)])
    found = {one["hosts"][0]: (one["remedy"], one["codes"]) for one in served.incidents() if not one["children"]}
    assert found == {
        "lost": ("reboot", [79]),
        "hung": ("reset", [119]),
        "bug": ("restart-job", [31]),
        "box": ("restart-job", []),
    }
    status = served.client.status()
    assert (status["hosts"]["critical"], status["hosts_to_drain"]) == (3, 2)
    assert status["remedies"] == {"reboot": 1, "reset": 1, "restart-job": 2}
    assert "2 hosts to drain" in served.command("status").output
    assert sorted(listed(served, "remedy:drain")) == ["hung", "lost"]
    assert (listed(served, "code:79"), listed(served, "code:7"), listed(served, "remedy:reset")) == (
        ["lost"],
        [],
        ["hung"],
    )
    assert [one["hosts"] for one in served.client.incidents(filter="remedy:reset code:119")] == [["hung"]]
    rows = served.client.query("SELECT host, remedy, codes FROM incidents WHERE host IS NOT NULL")
    assert {row["host"]: (row["remedy"], row["codes"]) for row in rows} == found


def test_a_mistyped_filter_is_refused_and_a_sort_shows_its_column(served):
    served.send("a", pool="x", readings=[Reading(uuid(0), now(), {"temperature": 87, "power": 412_000})])
    for term, hint in (
        ("poool:x", "Did you mean pool"),
        ("rack:7", "not a field"),
        ("code:x", "number"),
        ("remedy:x", "drain"),
        ("--hosts=gpu[1-", "not a host list"),
    ):
        done = served.command("hosts", term)
        assert (done.exit_code, hint in done.output) == (2, True), term
    assert "87" in served.command("hosts", "--sort", "temperature").output
    assert "412" in served.command("hosts", "--sort", "power").output


def test_a_recording_counts_in_fleet_wide_results_only_without_live_hosts(served):
    line = TICKET.format(time=times.to_iso(now() - HOUR))
    assert served.command("import", "-", input=line).exit_code == 0
    assert [one["code"] for one in served.client.xids(since="1d")] == [79]
    assert "Xid 79" in served.command("events", "--since", "1d").output
    for host in "abc":
        send_host(served, host, 6, start=now() - 5 * MINUTE, drivers=[(0, "570.86")])
    served.client.analyze()
    assert (
        served.client.xids(since="1d") == served.client.report("xid")["xid"]["by_code"] == served.client.events() == []
    )
    assert served.command("drift", "--check").exit_code == 0
    assert served.client.drift_coverage()["judged"] == ["a", "b", "c"]
    assert "left out unless --hosts" in served.command("events").output
    assert [one["code"] for one in served.client.xids(hosts="filed", since="1d")] == [79]
    assert "filed" in served.client.drift_coverage(hosts="filed")["judged"]


def test_drift_since_tells_of_an_upgrade_that_was_rolled_back(served):
    drivers = [(0, "570.86"), (60, "580.95"), (90, "570.86")]
    send_host(served, "a", 121, start=now() - 2 * HOUR, drivers=drivers)
    assert [row["summary"] for row in served.client.drift(since="100m")] == [
        "Driver went to 580.95, and then back to 570.86"
    ]
    assert served.client.drift(since="20m") == []


def test_the_xid_report_counts_a_fault_once_and_does_not_extrapolate(served):
    send_host(served, "a", 11, events=[xid_at(5, 0, 119), verdict(301, 0, 1), verdict(301, 1, 1)])
    served.client.analyze()
    (rate,) = served.client.xids(**between(0, 11))
    assert (rate["code"], rate["occurrences"], rate["per_1000_gpu_days"]) == (119, 1, None)


def test_a_bad_driver_on_four_hosts_is_four_outages(served):
    for host in "abcd":
        send_host(served, host, 21, gpus=8, start=now() - 20 * MINUTE, fails=[(10, 15)])
    served.client.analyze()
    assert "4 outages, which hit 32 GPUs" in " ".join(served.command("availability").output.split())


def test_a_slowdown_gives_its_reason_temperature_and_clock(served):
    start, values = now() - 5 * MINUTE, {"clock_reasons": 0x48, "temperature": 91, "sm_clock": 345}
    served.send(gpus=gpus(1), readings=readings(0, 0, 310, start=start, **values))
    (found,) = served.incidents()
    said = " ".join([found["summary"], *found["evidence"]])
    assert all(word in said for word in ("thermal", "91", "345")) and "0x" not in said


def test_the_chart_falls_when_every_gpu_is_unknown(served):
    send_host(served, "a", 24 * 60 - 60, step=10, start=now() - DAY)
    served.client.analyze()
    present = served.client.status()["gpus"]
    assert present["unknown"] == present["total"]
    chart = history.usable_chart(served.client.availability(since="1d", points=40), 6, present)
    labels = ["".join(segment.text for segment in line).partition("┤")[0].strip() for line in laid_out(chart, 60).lines]
    assert "0" in labels
