import pytest

from fleetview_core.util.times import now
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.facts import xid
from tests.rig.screen import shown


@pytest.mark.slow
async def test_events_are_grouped_explained_and_filtered(fleet):
    for host in ("gpu001", "gpu003"):
        fleet.send(host, events=[xid(1, gpu, 13, start=now(), count=500) for gpu in (0, 1)])
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("4")
        await shown(pilot, "gpu[001,003]", "Xid 13 ×2,000", "compute-sanitizer")
        await pilot.press("slash", *"code:119", "enter")
        assert "Xid 13" not in await shown(pilot, "1 event", "GSP firmware timeout: critical")
