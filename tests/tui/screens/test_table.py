from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import cursor_line, shown
from tests.tui.fleets import report


async def test_a_long_list_is_loaded_as_the_cursor_goes(served, monkeypatch):
    monkeypatch.setattr("fleetview_tui.screens.table.ROWS_AT_ONCE", 4)
    for number in range(7):
        report(served, f"h{number}")
    async with Dashboard(served.client).run_test() as pilot:
        await pilot.press("2")
        assert "h6" not in await shown(pilot, "7 hosts", "h3")
        await pilot.press("G")
        await shown(pilot, "h6")


async def test_a_refused_filter_is_explained_and_can_be_corrected(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("2", "slash", *"pol:t")
        assert "gpu001" not in await shown(pilot, "pol: is not a field", "pol:t", "esc Clear it")
        await pilot.press("ctrl+u", *"gpu004", "enter")
        assert "gpu004" in cursor_line(await shown(pilot, "1 of 4 hosts"))
