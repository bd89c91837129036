import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_analysis.availability import intervals, totals
from fleetview_analysis.diagnosis.diagnose import diagnose
from fleetview_analysis.model import periods
from fleetview_analysis.model.history import Declared, History, state_runs_of
from fleetview_core.catalog.xids import XidTable
from fleetview_core.util.times import DAY, SECOND
from tests.rig.facts import START, gpus, heartbeats, readings, uuid, xid

STEP = 10 * SECOND
PERIODS = st.lists(st.tuples(st.integers(0, 40), st.integers(1, 9)).map(lambda p: (p[0], p[0] + p[1])), max_size=8)


def points(found):
    return {point for start, end in found for point in range(start, end)}


def intervals_of(values, events=(), **more):
    history = History(
        "h", gpus(2), state_runs_of(values, STEP), list(events), **{"watched": [(0, START + DAY)], **more}
    )
    history.quiet_until = START + DAY
    return diagnose(history, XidTable()).intervals


def seconds(found, gpu=0):
    own = (one for one in found if one.gpu == uuid(gpu))
    return [((one.since - START) // SECOND, one.state, one.cause) for one in own]


def summary(found, until, by="host", points=0, since=0):
    frame = pl.DataFrame([{"host": "h", **one._asdict()} for one in found], schema_overrides={"repaired": pl.Int64})
    return totals.summarise(frame, START + since * SECOND, START + until * SECOND, by, points)


@given(PERIODS, PERIODS)
def test_split_is_intersection_and_difference(these, those):
    inside, outside = periods.split(periods.union(these), periods.union(those))
    assert (points(inside), points(outside)) == (points(these) & points(those), points(these) - points(those))
    assert (inside, outside) == (periods.union(inside), periods.union(outside))


@given(st.lists(st.sampled_from([1, 1, 0, None]), min_size=1, max_size=40), PERIODS)
def test_every_second_has_the_first_state_that_applies(script, maintenance):
    script = [1, *script, 1]
    values = [
        r for n, ok in enumerate(script) if ok is not None for r in readings(0, n * 10, n * 10 + 10, cuda_available=ok)
    ]
    declared = Declared(maintenance=tuple((START + a * STEP, START + b * STEP) for a, b in maintenance))
    expected = dict.fromkeys(("available", "unavailable", "unknown", "maintenance"), 0)
    read = [n for n, ok in enumerate(script) if ok is not None]
    for n in range(len(script)):
        before, after = max(m for m in read if m <= n), min(m for m in read if m >= n)
        state = "unknown" if after - before > 3 else "available" if script[before] else "unavailable"
        expected["maintenance" if n in points(maintenance) else state] += 10
    found = summary(intervals_of(values, declared=declared), len(script) * 10, points=7)
    assert {state: found[f"{state}_seconds"] for state in expected} == expected
    assert all(point["usable"] is None or 0 <= point["usable"] <= 1 for point in found["timeline"])


@given(st.integers(0, 400))
def test_splicing_at_any_horizon_changes_nothing(horizon):
    found = intervals_of(
        readings(0, 0, 100) + readings(0, 100, 200, cuda_available=0) + readings(0, 300, 350, cuda_available=1)
    )
    at = START + horizon * SECOND
    kept = [one for one in found if one.until < at]
    assert sorted(kept + intervals.spliced([one for one in found if one.until >= at], found, at)) == sorted(found)


def test_a_lost_gpu_is_unavailable_and_its_sibling_is_not():
    values = readings(0, 0, 600) + readings(1, 0, 100) + heartbeats(0, 600)
    found = intervals_of(values, [xid(95, 1, 79)])
    assert seconds(found, 1) == [
        (0, "available", None),
        (95, "unavailable", "gpu-lost"),
        (600, "unknown", "host-silent"),
    ]
    assert seconds(found, 0) == [(0, "available", None), (600, "unknown", "host-silent")]


def test_a_jobs_bug_costs_nothing_and_a_gpu_that_cannot_be_read_is_unknown():
    values = readings(0, 0, 100) + readings(0, 100, 200, nvml_error=4) + readings(0, 200, 300)
    assert seconds(intervals_of(values, [xid(50, 0, 13)]))[:3] == [
        (0, "available", None),
        (100, "unknown", "not-read"),
        (200, "available", None),
    ]


def test_a_gap_that_nobody_watched_is_the_collectors():
    found = intervals_of(readings(0, 0, 100) + readings(0, 500, 600), watched=[(START + 400 * SECOND, START + DAY)])
    assert seconds(found)[1:4] == [
        (100, "unknown", "collector-down"),
        (400, "unknown", "host-silent"),
        (500, "available", None),
    ]
    figures = summary(found, 600)
    assert (figures["availability"], figures["collector_down_seconds"], figures["failures"]) == (1, 300, 0)


def test_an_outage_runs_through_the_reboot_that_mends_it():
    values = (
        readings(0, 0, 100, cuda_available=1)
        + readings(0, 100, 200, cuda_available=0)
        + readings(0, 400, 700, cuda_available=1)
    )
    figures = summary(intervals_of(values), 700, points=7)
    assert (figures["failures"], figures["mttr_seconds"], figures["mtbf_seconds"]) == (1, 300, 400)
    assert (figures["availability"], figures["usable"]) == (0.8, pytest.approx(4 / 7))
    assert [point["availability"] for point in figures["timeline"]] == [1, 0, None, None, 1, 1, 1]
    assert summary(intervals_of(values), 700, since=150)["failures"] == 0
