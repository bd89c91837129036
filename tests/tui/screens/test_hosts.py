import pytest

from fleetview_core.util.times import now
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.facts import xid
from tests.rig.screen import cursor_line, shown


@pytest.mark.slow
async def test_hosts_filter_and_sort_and_esc_restores_them(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("2")
        assert "gpu002" in cursor_line(await shown(pilot, "4 hosts, worst first"))
        await pilot.press("s", "s", "s", "s")
        assert "gpu001" in cursor_line(await shown(pilot, "highest temperature first"))
        await pilot.press("slash", *"pool:train !gpu001", "enter")
        await shown(pilot, "2 of 4 hosts")
        await pilot.press("j", "enter")
        await shown(pilot, "Hosts › gpu003", "config-drift")
        await pilot.press("tab", "G")
        await shown(pilot, "550.54  ▲ expected 570.86")
        await pilot.press("escape")
        assert "gpu003" in cursor_line(await shown(pilot, "/pool:train !gpu001"))
        await pilot.press("escape", "o")
        assert "gpu004" not in await shown(pilot, "2 of 4 hosts have problems")


@pytest.mark.slow
async def test_a_refresh_does_not_move_the_cursor_off_its_host(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("2")
        await shown(pilot, "gpu004")
        fleet.send("gpu004", events=[xid(0, 0, 79, start=now())])
        assert "gpu002" in cursor_line(await shown(pilot, "gpu-lost"))
