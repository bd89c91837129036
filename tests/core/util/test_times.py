from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError

NOON = times.from_iso("2026-03-01T12:00:00Z")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", "2026-03-01T10:00:00Z"),
        ("1d12h", "2026-02-28T00:00:00Z"),
        ("3:12", "2026-03-01T03:12:00Z"),
        ("23:30:05", "2026-02-28T23:30:05Z"),
        ("2026-01-02", "2026-01-02T00:00:00Z"),
        ("2026-01-02T03:04:05+02:00", "2026-01-02T01:04:05Z"),
    ],
)
def test_moments(text, expected):
    assert times.parse_moment(text, NOON, UTC) == times.from_iso(expected)


@pytest.mark.parametrize(("text", "minutes"), [("11:55", -5), ("12:20", 20), ("1h", -60)])
def test_a_period_that_is_still_running_ends_today(text, minutes):
    assert times.parse_end(text, NOON - 10 * times.MINUTE, NOON, UTC) == NOON + minutes * times.MINUTE


@pytest.mark.parametrize("text", ["", "yesterday", "25:00", "7", "2026-13-01", "2h ago"])
def test_what_is_no_moment_is_refused(text):
    with pytest.raises(FleetviewError, match="is not a time"):
        times.parse_moment(text, NOON)


@given(st.integers(0, 2**52))
def test_instants_survive_iso(at):
    assert times.from_iso(times.to_iso(at)) == at
