import pytest
from textual.events import Key

from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import shown


def burst(app, keys):
    """As a lagging link delivers them: all before the first is handled."""
    for key in keys:
        app.post_message(Key(key, {"slash": "/", "space": " "}.get(key, key if len(key) == 1 else None)))


@pytest.mark.slow
async def test_keys_that_come_in_a_burst_go_where_they_were_meant_to(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("3")
        await shown(pilot, "2 open incidents")
        burst(pilot.app, ["slash", *"xid", "enter"])
        await shown(pilot, "/xid", "1 open incident")
        burst(pilot.app, ["m", *"max", "tab", *"10m", "tab", "space", "enter", "colon", "pagedown", "escape"])
        await shown(pilot, "2 in maintenance")
    assert fleet.client.query("SELECT kind, comment, until - ts AS length FROM actions") == [
        {"kind": "silence", "comment": "max", "length": 600}
    ]
