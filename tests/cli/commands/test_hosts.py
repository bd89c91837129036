import json

from fleetview_core.model.facts import Reading, Snapshot, Topic
from fleetview_core.model.software import Container, ContainerReport, body_of
from fleetview_core.util.times import MINUTE, now
from tests.rig.facts import uuid, xid
from tests.rig.fleets import card, send_host, xid_at


def listed(served, *terms):
    return [one["host"] for one in json.loads(served.command("hosts", *terms, "--json").stdout)]


def test_filters_choose_hosts_incidents_and_events_alike(served):
    for number, pool in enumerate(["train", "train", "infer"]):
        start = now() - 5 * MINUTE
        events = [xid(9, 0, [119, 13, 13][number], start=start)]
        send_host(served, f"g{number}", 6, start=start, pool=pool, drivers=[(0, f"5{7 + number}0.1")], events=events)
    served.client.analyze()
    for text, expected in {
        "pool:train": "g0 g1",
        "!pool:train": "g2",
        "g[1-9] driver:580,570": "g1",
        "cause:gsp": "g0",
        "owner:application": "g1 g2",
        "' OR 1=1 --": "",
    }.items():
        incidents = [one for one in served.client.incidents(filter=text) if one["cause"] != "config-drift"]
        assert " ".join(sorted(one["hosts"][0] for one in incidents)) == expected
        assert " ".join(sorted(one["host"] for one in served.client.events(filter=text))) == expected
        assert " ".join(one["host"] for one in served.client.hosts(filter=text, sort="name")) == expected
    assert served.command("hosts", "pool:train", "--list").output == "g[0-1]\n"
    assert served.command("hosts", "--pool", "infer", "--list").output == "g2\n"
    assert "580.1" in served.command("availability", "--group-by", "driver").output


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
