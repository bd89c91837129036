import gc

import pytest
from textual.strip import Strip

from fleetview_core.util.times import HOUR, MINUTE, now, to_iso
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.fleets import send_host
from tests.rig.screen import shown


@pytest.mark.slow
async def test_time_travel_shows_the_past_on_every_screen_and_offers_no_action(served):
    start = (now() - HOUR) // MINUTE * MINUTE
    for host in "ab":
        send_host(served, host, 61, start=start, fails=[(10, 20)] * (host == "a"), pool="p")
    served.client.analyze()
    async with Dashboard(served.client).run_test() as pilot:
        await shown(pilot, "4 of 4 GPUs usable", "Nothing is wrong")
        await pilot.press("t", *to_iso(start + 19 * MINUTE)[:16], "enter")
        assert "Ack" not in await shown(pilot, " AT ", "2 of 4 GPUs usable", "cuda-unavailable")
        for key, phrase in (("2", "✖ critical"), ("3", "1 open incident"), ("6", "76.315% available")):
            await pilot.press(key)
            await shown(pilot, " AT ", phrase)
        await pilot.press("right_square_bracket")
        await shown(pilot, " AT ", "4 of 4 GPUs usable")
        await pilot.press("n", "s")
        assert " AT " not in await shown(pilot, "data ", "Model", "cuda-unavailable")


async def test_a_screen_last_seen_in_the_past_is_not_shown_as_the_present(served):
    send_host(served, "a", 61, start=now() - HOUR, fails=[(50, 99)])
    served.client.analyze()
    async with Dashboard(served.client, at=now() - 30 * MINUTE).run_test() as pilot:
        await pilot.press("2")
        await shown(pilot, "● ok")
        await pilot.press("1", "n")
        await shown(pilot, "0 of 2 GPUs usable")
        served.__exit__()
        await pilot.press("2")
        assert "● ok" not in await shown(pilot, "STALE")


@pytest.mark.slow
async def test_screens_that_were_left_do_not_stay_in_memory(fleet):
    async def lines_kept_after_a_visit():
        await pilot.press("enter")
        await shown(pilot, "› gpu002", "✖ unavailable")
        await pilot.press("question_mark")
        await shown(pilot, "This screen")
        await pilot.press("escape", "escape")
        await shown(pilot, "worst first", "gpu002")
        gc.collect()
        return sum(type(one) is Strip for one in gc.get_objects())

    async with Dashboard(fleet.client).run_test(size=(80, 100)) as pilot:
        await pilot.press("2")
        await shown(pilot, "worst first", "gpu002")
        counts = [await lines_kept_after_a_visit() for _ in range(7)]
        # One visit draws several hundred lines. The screen that was just left may not have gone yet.
        assert min(counts[5:]) < max(counts[:2]) + 200, counts
