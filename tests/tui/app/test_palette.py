from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import shown


async def test_the_palette_jumps_to_a_host(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("colon", *"u004")
        await shown(pilot, "gpu004  ok")
        await pilot.press("enter")
        await shown(pilot, "Fleet › gpu004")
