"""Who is told what and when, on a clock of the test's own. Times are seconds."""

import msgspec
import pytest

from fleetview_analysis.model.incidents import FLEET, Impact, Incident
from fleetview_collector.alerting.groups import AlertGroup, AlertGroups
from fleetview_collector.alerting.routing import Alert, Route
from fleetview_collector.alerting.sent_alerts import SentAlerts
from fleetview_core.catalog.causes import Confidence, Owner, Severity
from fleetview_core.config.alert_settings import AlertSettings
from fleetview_core.util.times import SECOND
from tests.rig.facts import START

CRITICAL, WARNING = Severity.CRITICAL, Severity.WARNING


def alert(key, *hosts, cause="gpu-lost", severity=CRITICAL, gpu="GPU-0", common=None, **more):
    hosts = hosts or [key]
    impacts = [Impact(gpu, None, START, None, True, host) for host in hosts]
    own = hosts[0] if len(hosts) == 1 else FLEET
    incident = Incident(
        own, cause, severity, Owner.HARDWARE, Confidence.CONFIRMED, START, None, impacts, "", [], "", False
    )
    incident.common_cause = common
    return Alert(key, incident, **more)


def drop(*hosts):
    parent = alert("drop", *hosts, cause="availability-drop", common="gpu-lost")
    return [parent, *(alert(host, parent="drop") for host in hosts)]


class Listener:
    def __init__(self, route=None, **timing):
        self.route, self.timing, self.now = route or Route(), AlertSettings(**{"resolve_wait": 60} | timing), START
        self.groups = AlertGroups(self.route, self.timing, [])
        self.stored = b"[]"

    def during(self, seconds, *alerts):
        self.notices = []
        for _ in range(seconds):
            self.now += SECOND
            self.notices += self.groups.step({one.id: one for one in alerts}, self.now)
            if self.groups.changed:
                self.stored = msgspec.json.encode(self.groups.groups)
        return [(one.status, sorted(one.open), sorted(one.ended)) for one in self.notices]

    def restart(self):
        self.groups = AlertGroups(self.route, self.timing, msgspec.json.decode(self.stored, type=list[AlertGroup]))


def test_a_blip_shorter_than_the_wait_is_not_told():
    listener = Listener()
    assert listener.during(29, alert("a")) + listener.during(300) == []


def test_hosts_failing_together_are_one_message_and_one_resolution_across_a_restart():
    listener, many = Listener(), [alert(f"h{number:03}") for number in range(200)]
    ids = [one.id for one in many]
    assert listener.during(10, *many[:3]) == []
    assert listener.during(40, *many) == [("firing", ids, [])]
    listener.restart()
    assert listener.during(40, *many) == []
    assert listener.during(200) == [("resolved", [], ids)]


def test_a_later_failure_of_the_same_cause_is_a_page_of_its_own():
    listener = Listener()
    listener.during(200, alert("a"))
    (first,) = listener.notices
    assert listener.during(40, alert("a"), alert("b")) == [("firing", ["b"], [])]
    assert set(listener.notices[0].keys).isdisjoint(first.keys)


def test_a_slow_rollout_is_told_once_in_each_interval():
    listener, told = Listener(), []
    for count in range(1, 30):
        told += listener.during(10, *(alert(f"h{number}") for number in range(count)))
    assert [len(ids) for _, ids, _ in told] == [4, 12, 12]


def test_flapping_and_a_new_id_for_the_same_fault_are_not_news():
    listener = Listener()
    listener.during(40, alert("a"))
    for _ in range(5):
        assert listener.during(50) + listener.during(50, alert("a")) == []
    assert listener.during(300, alert("renamed", "a")) == []
    assert listener.during(70) == [("resolved", [], ["renamed"])]


def test_rising_severity_pages_again_at_once_and_both_pages_are_resolved():
    listener = Listener()
    listener.during(31, alert("a", severity=WARNING))
    assert listener.during(31, alert("a")) == [("worse", ["a"], [])]
    assert listener.during(200, alert("a", severity=WARNING)) + listener.during(200, alert("a")) == []
    listener.during(70)
    assert len(set(listener.notices[0].keys)) == 2


def test_a_parent_takes_over_its_children_and_ends_with_the_last_of_them():
    listener = Listener()
    listener.during(40, alert("a"))
    (early,) = listener.notices
    assert listener.during(40, *drop("a", "b", "c")) == [("firing", ["a", "b", "c", "drop"], [])]
    assert [status for status, *_ in listener.during(300, *drop("a", "b", "c", "d"))] == ["worse"]
    assert listener.during(300, alert("d")) == [("recovering", ["d"], ["a", "b", "c", "drop"])]
    assert listener.during(300) == [("resolved", [], ["d"])]
    assert early.keys[0] in listener.notices[0].keys


def test_children_are_told_where_their_parent_is_not_routed():
    listener = Listener(Route(pools=frozenset(["p"])))
    parent, first, _ = drop("a", "b")
    child = Alert("a", first.incident, frozenset(["p"]), ("drop",))
    assert listener.during(40, parent, child) == [("firing", ["a"], [])]


def test_silences_and_acknowledgements_hold_back_news_but_not_resolutions():
    listener = Listener(repeat=100)
    assert listener.during(200, alert("a", silenced=True), alert("b", acknowledged=True)) == []
    assert [status for status, *_ in listener.during(140, alert("a"))] == ["firing", "reminder"]
    assert listener.during(300, alert("a", gpu="GPU-1", silenced=True)) == []
    assert listener.during(70) == [("resolved", [], ["a"])]


def test_routes_choose_by_severity_owner_pool_and_cause():
    one = alert("a", severity=WARNING, pools=frozenset(["train"]))
    assert Route(WARNING, frozenset(["hardware"]), frozenset(["train", "x"]), frozenset(["gpu-lost"])).takes(one)
    other = frozenset(["host"])
    assert not any(
        route.takes(one) for route in (Route(CRITICAL), Route(owners=other), Route(pools=other), Route(causes=other))
    )
    assert Route(causes=frozenset(["gpu-lost"])).takes(drop("a", "b")[0])


def test_alertmanagers_labels_change_only_with_severity_and_the_old_alert_ends():
    mirror = SentAlerts(Route(), AlertSettings(group_wait=0), {})

    def step(one):
        view = {"id": "a", "children": [], "changes": [], "opened": "2026-03-01T00:00:00Z", **one.incident.finding()}
        alerts = mirror.step({"a": one}, lambda ids: [view] * len(ids), START, refresh=True)
        return [(alert.labels["severity"], alert.annotations.get("outcome")) for alert in alerts]

    assert step(alert("a", severity=WARNING)) == [("warning", None)]
    assert step(alert("a", severity=WARNING, pools=frozenset(["moved"]), acknowledged=True)) == []
    assert step(alert("a")) == [("warning", "still open, now as critical"), ("critical", None)]
    assert step(alert("a", silenced=True)) == [("critical", "still open, and silenced in fleetview")]
    assert step(alert("a")) == [("critical", None)]


@pytest.mark.parametrize("away", [90, 300, 590])
def test_a_fault_that_keeps_coming_back_is_one_page(away):
    listener, told = Listener(resolve_wait=AlertSettings().resolve_wait), []
    for _ in range(6):
        told += listener.during(60, alert("a")) + listener.during(away)
    assert [status for status, *_ in told + listener.during(700)] == ["firing", "resolved"]


def test_with_a_short_wait_its_return_continues_the_thread_and_is_then_held_open():
    listener, notices = Listener(), []
    for _ in range(6):
        for seconds, alerts in ((60, [alert("a")]), (120, [])):
            listener.during(seconds, *alerts)
            notices += listener.notices
            listener.restart()
    listener.during(700)
    assert [one.status for one in notices + listener.notices] == ["firing", "resolved", "flapping", "resolved"]
    assert len({tuple(one.keys) for one in notices}) == 1
