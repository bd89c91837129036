from fleetview_core.util.times import MINUTE, now, to_iso
from tests.rig.facts import gpus, readings
from tests.rig.fleets import at, card, send_host


def test_the_past_is_answered_as_it_stood(served):
    start = now() - 60 * MINUTE
    send_host(served, "a", 61, start=start, fails=[(10, 20)], drivers=[(0, "1"), (30, "2")])
    send_host(served, "b", 61, start=start, silent=[(12, 40)])
    served.client.analyze()
    then = to_iso(at(15.5, start))
    assert served.client.status(at=then)["gpus"] == {
        "total": 4,
        "available": 0,
        "unavailable": 2,
        "unknown": 2,
        "maintenance": 0,
    }
    host = served.client.host("a", at=then)
    assert (host["driver"], host["gpus"][0]["cuda"], host["incidents"][0]["closed"]) == ("1", "failed", None)
    assert [one["cause"] for one in served.client.incidents(at=then)] == ["cuda-unavailable", "host-silent"]
    assert served.client.status(at=to_iso(start - MINUTE))["hosts"]["total"] == 0
    series = served.client.series("b", card("b", 0), since=to_iso(start), points=61, metrics=["cuda_available"])
    assert 26 <= series["metrics"]["cuda_available"]["own"].count(None) <= 30


def test_a_slowdown_gives_its_reason_temperature_and_clock(served):
    start, values = now() - 5 * MINUTE, {"clock_reasons": 0x48, "temperature": 91, "sm_clock": 345}
    served.send(gpus=gpus(1), readings=readings(0, 0, 310, start=start, **values))
    (found,) = served.incidents()
    said = " ".join([found["summary"], *found["evidence"]])
    assert all(word in said for word in ("thermal", "91", "345")) and "0x" not in said
