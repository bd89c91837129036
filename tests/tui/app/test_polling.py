import socket
import threading

import pytest

import fleetview
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.screen import shown
from tests.tui.fleets import report


@pytest.mark.slow
async def test_with_the_collector_gone_the_view_is_marked_stale_until_it_returns(served):
    report(served, "gpu001")
    async with Dashboard(served.client, "light").run_test() as pilot:
        await shown(pilot, "● 2 of 2 GPUs usable")
        served.__exit__()
        await shown(pilot, "STALE", "No answer from", "gpu001")
        served.__enter__()
        await shown(pilot, "● 2 of 2 GPUs usable")
        await pilot.press("p")
        await shown(pilot, "PAUSED")


@pytest.mark.slow
async def test_no_call_runs_on_the_interface_thread(fleet):
    callers, client = set(), fleetview.connect(fleet.url, fleet.token("operator"))
    call = client._call
    client._call = lambda *given, **named: callers.add(threading.current_thread()) or call(*given, **named)
    async with Dashboard(client).run_test() as pilot:
        await shown(pilot, "a Ack")
        await pilot.press("a", "enter", *"23456", "colon", "g")
        await shown(pilot, "gpu004  ok")
    assert callers
    assert threading.current_thread() not in callers


def test_quitting_does_not_wait_for_a_collector_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        app = Dashboard(fleetview.connect(f"http://127.0.0.1:{frozen.getsockname()[1]}", "token"))
        callers, status = [], app.poller.client.status
        app.poller.client.status = lambda **named: callers.append(threading.current_thread()) or status(**named)

        async def quit_once_it_has_asked(pilot):
            while not callers:
                await pilot.pause()
            await pilot.press("q")

        app.run(headless=True, auto_pilot=quit_once_it_has_asked)
        assert callers[0].is_alive() and callers[0].daemon
