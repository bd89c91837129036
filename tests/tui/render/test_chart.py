from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.util.times import MINUTE
from fleetview_tui.render.chart import Chart, Line
from fleetview_tui.widgets.pager import laid_out
from tests.rig.facts import START


def drawn(values, width=26, **more):
    chart = Chart(START, MINUTE, [Line(values, "cyan")], 2 * MINUTE, **more)
    return ["".join(segment.text for segment in line) for line in laid_out(chart, width).lines]


def test_a_gap_is_left_empty_and_a_missed_reading_is_bridged():
    (line,) = [row[6:] for row in drawn([5, 5, None, 5, None, None, None, None, 5, 5], height=2)[:-1]]
    assert len(line.split()) == 2


def test_an_event_stands_on_the_axis_at_its_time():
    assert drawn([1] * 11, marks=[(START + 5 * MINUTE, "✖", "red")])[-1].index("✖") == 6 + 10


@given(st.lists(st.none() | st.floats(-100, 1e6), max_size=60), st.integers(10, 90), st.integers(2, 12))
def test_any_values_fill_exactly_the_room_given(values, width, height):
    assert [len(row) for row in drawn(values, width, height=height, ceiling=100)] == [width] * height
