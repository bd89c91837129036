"""However readings reach a real collector, its incidents are those found in all of them at once."""

import random

import polars as pl
import pytest

from fleetview_analysis.anomalies.scan import find_anomalies
from fleetview_collector.evaluation.detectors import anomalies
from fleetview_collector.store.samples import anomaly_readings
from fleetview_collector.store.store import Store
from fleetview_core.catalog.metrics import BY_KEY
from fleetview_core.model.facts import Reading
from fleetview_core.util.times import MINUTE, SECOND, now, to_iso
from tests.rig.facts import START, gpus, heartbeats, uuid

CAUSES = ("thermal-outlier", "straggler", "errors-accelerating", "unusual-behaviour")


def simulated(first, last, cards=4):
    """From minute 20 GPU 0 is hot until 45, and GPU 1 is slow for good. GPU 2 counts errors from 30."""
    found = []
    for second in range(first * 60, last * 60, 20):
        chance, minute = random.Random(second), second / 60
        for gpu in range(cards):
            values = {
                "utilization": 99,
                "power": chance.randrange(680_000, 700_000),
                "temperature": 50 + gpu + chance.randrange(2) + 14 * (gpu == 0 and 20 <= minute < 45),
                "sm_clock": 1400 if gpu == 1 and minute >= 20 else chance.randrange(1850, 1950),
                "ecc_corrected": max(0, second - 1800) * (gpu == 2),
            }
            found.append(Reading(uuid(gpu), START + second * SECOND, values))
    return found


def at_once(readings):
    rows = [
        {"host": "gpu001", "gpu": one.gpu, "ts": one.at}
        | {BY_KEY[key].column: BY_KEY[key].to_column(value) for key, value in one.values.items()}
        for one in readings
    ]
    episodes = find_anomalies(pl.DataFrame(rows), {"gpu001": gpus(4)})
    return sorted((one.cause, to_iso(one.opened), one.closed and to_iso(one.closed), one.summary) for one in episodes)


def listed(served):
    return [one for one in served.incidents(all=True) if one["cause"] in CAUSES]


def stored(served):
    return sorted((one["cause"], one["opened"], one["closed"], one["summary"]) for one in listed(served))


def send(served, readings, host="gpu001"):
    served.send(host, gpus=gpus(4), readings=readings, interval=20 * SECOND)


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, 60)],
        [(0, 18), (18, 23), (23, 27), (27, 47), (47, 60)],
        [(0, 10), (35, 60), (22, 35), (10, 22)],
        [(0, 23), None, (23, 47), None, (47, 55), (56, 60), None, (55, 56)],
    ],
    ids=["at once", "in pieces", "late", "across restarts"],
)
@pytest.mark.slow
def test_the_order_of_arrival_does_not_matter(served, pieces, monkeypatch):
    monkeypatch.setattr(anomaly_readings, "ROWS_AT_ONCE", 150)
    for piece in pieces:
        if piece is None:
            served.restart()
        else:
            send(served, simulated(*piece))
            served.client.analyze()
    expected = at_once(simulated(0, 60))
    assert [one[0] for one in expected] == ["errors-accelerating", "straggler", "thermal-outlier"]
    assert stored(served) == expected


def test_a_metric_that_arrives_late_is_judged_and_ids_stay(served):
    whole = simulated(0, 40)
    send(served, [Reading(one.gpu, one.at, {k: v for k, v in one.values.items() if k != "sm_clock"}) for one in whole])
    before = {one["cause"]: one["id"] for one in listed(served)}
    assert sorted(before) == ["errors-accelerating", "thermal-outlier"]
    send(served, whole)
    assert stored(served) == at_once(whole)
    assert before.items() < {one["cause"]: one["id"] for one in listed(served)}.items()


def test_late_readings_that_disprove_an_incident_retract_it(served):
    slow = [one for one in simulated(20, 28, cards=2) if one.at % MINUTE == 0]
    send(served, slow)
    assert [one["cause"] for one in listed(served)] == ["straggler"]
    rest = [one for one in simulated(20, 28, cards=2) if one.at % MINUTE]
    send(served, [Reading(one.gpu, one.at, one.values | {"sm_clock": 1900}) for one in rest])
    assert listed(served) == []


@pytest.mark.slow
def test_a_round_that_fails_is_made_up_for(served, monkeypatch):
    send(served, simulated(0, 40))
    served.client.analyze()
    replace_incidents = Store.replace_incidents

    def failing(store, detector, *rest):
        if detector == "anomalies":
            raise OSError("disk full")
        return replace_incidents(store, detector, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "replace_incidents", failing)
        send(served, simulated(40, 60))
        assert stored(served) == at_once(simulated(0, 40))
    assert stored(served) == at_once(simulated(0, 60))


def test_hosts_are_judged_apart_in_batches(served, monkeypatch):
    monkeypatch.setattr(anomalies, "DEVICES_READ_AT_ONCE", 8)
    monkeypatch.setattr(anomalies, "DEVICES_JUDGED_AT_ONCE", 4)
    for host, last in (("a", 28), ("b", 15), ("c", 28)):
        send(served, simulated(0, last), host)
    assert sorted(one["hosts"][0] for one in listed(served)) == ["a", "a", "c", "c"]


def test_an_incident_closes_on_a_host_that_reports_no_gpu_any_more(served):
    send(served, simulated(0, 30, cards=1) + heartbeats(0, 65 * 60))
    assert [(one["cause"], one["closed"]) for one in listed(served)] == [
        ("thermal-outlier", to_iso(START + 30 * MINUTE))
    ]


def test_resolve_closes_an_anomaly_that_has_stopped_showing_until_it_shows_again(served):
    shift = now() // MINUTE * MINUTE - START - 40 * MINUTE

    def slow(first, last):
        send(served, [Reading(one.gpu, one.at + shift, one.values) for one in simulated(first, last, cards=2)])
        return [one["id"] for one in served.incidents(cause="straggler")]

    (incident,) = slow(18, 28)
    assert served.command("resolve", incident).output == "Resolved straggler on gpu001.\n"
    served.restart()
    assert slow(28, 30) == []
    assert slow(30, 41) == [incident]
    assert "Still open: straggler" in served.command("resolve", incident).output


def test_a_recording_is_judged_apart_from_the_live_host(served, tmp_path):
    send(served, simulated(0, 30))
    live = listed(served)
    rows = [
        f"2026/03/01 00:{minute:02}:05.000, {gpu}, 99 %, {(1900, 1900, 1900, 1300)[gpu]} MHz"
        for minute in range(10)
        for gpu in range(4)
    ]
    path = tmp_path / "old.csv"
    path.write_text("\n".join(["timestamp, index, utilization.gpu [%], clocks.sm [MHz]", *rows]))
    assert served.command("import", path, "--host", "gpu001").exit_code == 0
    assert [one for one in listed(served) if not one["imported"]] == live
    assert [(one["cause"], one["gpus"]) for one in listed(served) if one["imported"]] == [("straggler", [uuid(3)])]
