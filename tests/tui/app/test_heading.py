from fleetview_core.util.times import MINUTE
from fleetview_tui.app import heading
from tests.rig.facts import START


def test_a_step_back_leaves_the_present_even_as_a_minute_begins():
    minute, freshness = START // MINUTE * MINUTE, heading.Freshness("url")
    freshness.step(-1, minute + 1)
    assert freshness.wanted_at == minute - MINUTE


def test_tabs_that_do_not_fit_are_shortened_except_the_current_one():
    tabs = {"1": "Incidents", "2": "Availability"}
    assert heading.location(["Incidents"], tabs, 78).plain == "1 Incidents  2 Availability"
    assert heading.location(["Incidents"], tabs, 36).plain == "1 Incidents  2 Avail"
