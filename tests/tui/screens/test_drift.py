from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import cursor_line, shown


async def test_drift_by_pool_and_two_hosts_side_by_side(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("5")
        assert "train" in cursor_line(await shown(pilot, "Driver is 550.54"))
        await pilot.press("enter")
        await shown(pilot, "gpu003  gpu001", "550.54  570.86")
        await pilot.press("2")
        await shown(pilot, "worst first")
        await pilot.press("d", "G", "d")
        await shown(pilot, "gpu002 compared with gpu004", "No differences", "The same on both")


async def test_drift_is_filtered_like_the_other_lists(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("5", "slash", *"pool:infer")
        await shown(pilot, "/pool:infer", "No difference matches")
        await pilot.press("ctrl+u", *"driver:550")
        await shown(pilot, "/driver:550", "gpu003")
        await pilot.press("ctrl+u", *"pol:a")
        await shown(pilot, "Did you mean pool?")
