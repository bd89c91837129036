import pytest

import fleetview
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import shown


@pytest.mark.slow
async def test_acknowledge_silence_and_resolve_each_ask_first(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("3")
        await shown(pilot, "2 open incidents")
        await pilot.press("x")
        await shown(pilot, "Resolve gsp-timeout on gpu002?")
        await pilot.press("escape", "a", *"mine q", "enter")
        await shown(pilot, "(acked)")
        assert fleet.client.incidents()[0]["acknowledged"]["comment"] == "mine q"
        await pilot.press("x", "enter")
        await shown(pilot, "8 of 8 GPUs usable", "1 open incident")
        await pilot.press("x", "enter")
        await pilot.press("m", "tab", *"3d", "tab", "space", "enter")
        await shown(pilot, "2 in maintenance", "(silenced)")
        assert [(one["hosts"], one["maintenance"]) for one in fleet.client.silences()] == [(["gpu003"], True)]
        await pilot.press("o")
        await shown(pilot, "(closed)")


async def test_a_viewer_is_offered_no_action(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await shown(pilot, "a Ack")
    async with Dashboard(fleetview.connect(fleet.url, fleet.token("viewer"))).run_test() as pilot:
        assert "Ack" not in await shown(pilot, "c Copy")
        await pilot.press("x", "question_mark")
        assert "Resolve" not in await shown(pilot, "This screen", "Copy the fix")
