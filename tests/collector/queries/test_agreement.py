"""Every list, and `/metrics`, must filter and group alike."""

from fleetview_core.util.times import MINUTE, now
from tests.rig.fleets import send_host, xid_at

FILTERS = {
    "pool:train": "a",
    "!pool:train": "bc",
    "driver:580": "ab",
    "driver:80": "",
    "model:a100": "c",
    "code:119": "ac",
    "code:11": "",
    "owner:application": "b",
    "severity:critical driver:550,570": "c",
    "node-b,node-c": "bc",
}


def test_one_filter_picks_the_same_hosts_from_each_list(served):
    start = now() - 20 * MINUTE
    for name, pool, driver, code, more in (
        ("a", "train", "580.95", 119, {}),
        ("b", "infer", "580.95", 31, {}),
        ("c", "old", "550.54", 119, {"model": "NVIDIA A100"}),
    ):
        events = [xid_at(19, 0, code, start=start)]
        send_host(served, f"node-{name}", 21, start=start, pool=pool, drivers=[(0, driver)], events=events, **more)
    served.client.analyze()
    for text, names in FILTERS.items():
        expected = {f"node-{name}" for name in names}
        assert {one["host"] for one in served.client.hosts(filter=text)} == expected, text
        assert {one["host"] for one in served.client.events(filter=text)} == expected, text
        assert {host for one in served.client.incidents(filter=text) for host in one["hosts"]} == expected, text


def test_acknowledging_an_outage_leaves_a_child_with_another_cause_open_everywhere(served):
    start = now() - 20 * MINUTE
    for host in "abcd":
        send_host(served, host, 20, start=start, fails=[(10, 20)])
    send_host(served, "e", 20, start=start, events=[xid_at(10, 0, 119, start=start)])
    (outage,) = served.incidents(cause="availability-drop")
    served.client.ack(outage["id"])
    listed = {(one["cause"], one["parent"], bool(one["acknowledged"])) for one in served.incidents()}
    assert listed == {
        ("availability-drop", None, True),
        ("cuda-unavailable", outage["id"], True),
        ("gsp-timeout", outage["id"], False),
    }
    problems = {one["cause"]: one["acknowledged"] for one in served.client.status()["problems"]}
    assert problems == {"availability-drop": True, "gsp-timeout": False}
    metrics = served.request("GET", "/metrics", role="viewer").body.decode()
    assert 'cause="gsp-timeout",severity="critical",owner="hardware",handling="none",child="true"' in metrics


def test_a_second_acknowledgement_keeps_the_first_ones_comment(served):
    send_host(served, "a", 20, start=now() - 20 * MINUTE, fails=[(10, 20)])
    (incident,) = served.incidents()
    served.command("ack", incident["id"], "-m", "ticket 1")
    served.command("ack", incident["id"])
    assert served.incidents()[0]["acknowledged"]["comment"] == "ticket 1"
