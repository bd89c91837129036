import pytest

from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.model.software import Container, ContainerReport, body_of
from fleetview_core.util.times import now
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.facts import uuid, xid
from tests.rig.screen import shown
from tests.tui.fleets import report

NASTY = "train[/data/x]\x1b[2J"


@pytest.mark.slow
async def test_outside_text_stays_text(served):
    container = ContainerReport([Container("c", NASTY, "docker", access="ok")])
    snapshots = [
        Snapshot(Topic.PROCESSES, uuid(0), now(), {"list": [{"pid": 7, "name": NASTY}]}),
        Snapshot(Topic.CONTAINERS, "", now(), body_of(container)),
    ]
    events = [xid(0, 0, 13, "pid=7, name=[/x]\x1b]0;t, Ch 1", start=now())]
    report(served, "a[red]b/c", pool="[/p]", driver=NASTY, snapshots=snapshots, events=events)
    async with Dashboard(served.client).run_test(size=(160, 48)) as pilot:
        for keys, *phrases in (
            ("1", "a[red]b/c", "[/p]", r"in [/x]\x1b]0;t"),
            ("a", "Acknowledge application-bug on a[red]b/c?"),
            ("[ / b enter enter", "Timeline", ": [/b"),
            ("enter", r"docker train[/data/x]\x1b[2J", "› a[red]b/c"),
            ("e", r"name=[/x]\x1b]0;t"),
            ("colon r e d", "a[red]b/c  ok"),
        ):
            await pilot.press(*keys.split())
            assert "\x1b" not in await shown(pilot, *phrases)
