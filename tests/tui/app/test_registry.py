import re
from pathlib import Path

from fleetview_tui import screens
from fleetview_tui.app import registry
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import shown


def test_every_screen_that_another_opens_is_registered():
    source = "".join(path.read_text() for path in Path(screens.__file__).parent.glob("*.py"))
    opened = set(re.findall(r'self\.open\(\s*"([^"]+)"', source))
    assert "host" in opened and opened <= registry.SCREENS.keys()


async def test_each_tab_is_in_the_heading_the_help_and_the_palette(served):
    async with Dashboard(served.client).run_test(size=(120, 60)) as pilot:
        await shown(pilot, *(f"{key} {screen.TITLE}" for _, key, screen in registry.TABS))
        await pilot.press("question_mark")
        await shown(pilot, *(f"{key} {screen.TITLE}: {screen.DESCRIPTION}" for _, key, screen in registry.TABS))
        await pilot.press("escape", "colon", *"drift")
        await shown(pilot, registry.SCREENS["drift"].screen.DESCRIPTION, without=["Back to now", "Go to a time"])
        await pilot.press("enter")
        await shown(pilot, "No host has reported its configuration")
