from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import cursor_line, shown


async def test_the_help_scrolls_and_keeps_keys_from_the_screen_behind_it(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("2")
        await shown(pilot, "worst first", "gpu002")
        await pilot.press("question_mark")
        assert "Pause or resume" not in await shown(pilot, "Sort by the next column")
        await pilot.press("s", "m", "3", "G")
        await shown(pilot, "Pause or resume")
        await pilot.press("q", "j")
        assert "gpu002" not in cursor_line(await shown(pilot, "4 hosts, worst first"))
