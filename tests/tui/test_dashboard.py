import gc
import threading

import pytest
from textual.events import Key

import fleetview
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.model.software import Container, ContainerReport, body_of
from fleetview_core.util.times import HOUR, MINUTE, now, to_iso
from fleetview_tui.app.dashboard import Dashboard
from tests.rig.facts import gpus, readings, uuid, xid
from tests.rig.fleets import send_host
from tests.rig.screen import shown

NASTY = "train[/data/x]\x1b[2J"


def report(served, host, driver="570.86", temperature=50, **facts):
    snapshots = [Snapshot(Topic.CONFIG, "", now() - HOUR, {"driver.version": driver}), *facts.pop("snapshots", [])]
    values = readings([0, 1], 0, 10, start=now(), temperature=temperature)
    served.send(host, interval=MINUTE, gpus=gpus(2), readings=values, snapshots=snapshots, **facts)


@pytest.fixture
def fleet(served):
    report(served, "gpu001", pool="train", temperature=70)
    report(served, "gpu002", pool="train", events=[xid(0, 1, 119, start=now())])
    report(served, "gpu003", pool="train", driver="550.54")
    report(served, "gpu004", pool="infer")
    served.client.analyze()
    return served


def cursor_line(text):
    return next(line for line in text.splitlines() if line.startswith("›"))


async def test_an_empty_fleet_says_how_to_add_a_host_and_every_screen_opens(served):
    async with Dashboard(served.client).run_test() as pilot:
        assert "usable" not in await shown(pilot, "No host reports yet", "fleetview agent --collector")
        for key, phrase in (
            ("3", "No open incidents"),
            ("4", "No driver events"),
            ("5", "No host has"),
            ("6", "No live"),
        ):
            await pilot.press(key, "enter", "j", "a")
            await shown(pilot, phrase)


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_the_first_screen_says_why_and_what_to_do_and_leads_down_to_the_gpu(fleet, size):
    async with Dashboard(fleet.client).run_test(size=size) as pilot:
        await shown(pilot, "7 of 8 GPUs usable", "Xid 119", "gpu-reset", "▪✖", "data ")
        await pilot.press("c", "enter")
        assert f"--gpu-reset -i {uuid(1)}" in pilot.app.clipboard
        await shown(pilot, "Fleet › gsp-timeout", "hardware", "NVRM: Xid", "Timeline")
        await pilot.press("enter")
        await shown(pilot, "› gpu002", "✖ unavailable")
        await pilot.press("j", "enter")
        await shown(pilot, "› GPU 1", "Temperature", "last 15m", "Xid 119: GSP")
        await pilot.press("minus", "left")
        await shown(pilot, "› GPU 0", "last 1h")
        await pilot.press("enter")
        await shown(pilot, "Whole record", uuid(0))
        await pilot.press("escape", "escape")
        assert cursor_line(await shown(pilot, "✖ unavailable")).startswith("›1")


@pytest.mark.system
async def test_the_map_changes_its_metric_and_opens_a_host(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await shown(pilot, "▪✖")
        await pilot.press("v", "v")
        await shown(pilot, "temperature", "gpu001 ▆▆", "gpu003 ▄▄")
        await pilot.press("tab", "down", "right", "enter")
        await shown(pilot, "Fleet › gpu002")


@pytest.mark.system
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


@pytest.mark.system
async def test_a_refresh_does_not_move_the_cursor_off_its_host(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("2")
        await shown(pilot, "gpu004")
        fleet.send("gpu004", events=[xid(0, 0, 79, start=now())])
        assert "gpu002" in cursor_line(await shown(pilot, "gpu-lost"))


async def test_a_long_list_is_loaded_as_the_cursor_goes(served, monkeypatch):
    monkeypatch.setattr("fleetview_tui.screens.base.ROWS_AT_ONCE", 4)
    for number in range(7):
        report(served, f"h{number}")
    async with Dashboard(served.client).run_test() as pilot:
        await pilot.press("2")
        assert "h6" not in await shown(pilot, "7 hosts", "h3")
        await pilot.press("G")
        await shown(pilot, "h6")


@pytest.mark.system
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
        assert "Resolve" not in await shown(pilot, "Everywhere", "Copy the fix")


@pytest.mark.system
async def test_events_fold_storms_explain_each_code_and_filter(fleet):
    for host in ("gpu001", "gpu003"):
        fleet.send(host, events=[xid(1, gpu, 13, start=now(), count=500) for gpu in (0, 1)])
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("4")
        await shown(pilot, "gpu[001,003]", "Xid 13 ×2,000", "compute-sanitizer")
        await pilot.press("slash", *"code:119", "enter")
        assert "Xid 13" not in await shown(pilot, "1 event", "GSP firmware timeout: critical")


async def test_drift_by_pool_and_two_hosts_side_by_side(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("5")
        assert "train" in cursor_line(await shown(pilot, "Driver is 550.54"))
        await pilot.press("enter")
        await shown(pilot, "gpu003  gpu001", "550.54  570.86")
        await pilot.press("2")
        await shown(pilot, "worst first")
        await pilot.press("d", "G", "d")
        await shown(pilot, "gpu002 against gpu004", "No differences", "The same on both")


async def test_the_palette_jumps_to_a_host(fleet):
    async with Dashboard(fleet.client).run_test() as pilot:
        await pilot.press("colon", *"u004")
        await shown(pilot, "gpu004  ok")
        await pilot.press("enter")
        await shown(pilot, "Fleet › gpu004")


@pytest.mark.system
async def test_time_travel_shows_the_past_on_every_screen_and_offers_no_action(served):
    start = (now() - HOUR) // MINUTE * MINUTE
    for host in "ab":
        send_host(served, host, 61, start=start, fails=[(10, 20)] * (host == "a"), pool="p")
    served.client.analyze()
    async with Dashboard(served.client).run_test() as pilot:
        await shown(pilot, "4 of 4 GPUs usable", "Nothing is wrong")
        await pilot.press("t", *to_iso(start + 19 * MINUTE)[:16], "enter")
        assert "Ack" not in await shown(pilot, " AT ", "2 of 4 GPUs usable", "cuda-unavailable")
        for key, phrase in (("2", "✖ critical"), ("3", "1 open incident"), ("6", "76.315% available")):
            await pilot.press(key)
            await shown(pilot, " AT ", phrase)
        await pilot.press("right_square_bracket")
        await shown(pilot, " AT ", "4 of 4 GPUs usable")
        await pilot.press("n", "s")
        assert " AT " not in await shown(pilot, "data ", "Model", "cuda-unavailable")


@pytest.mark.system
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


@pytest.mark.system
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


@pytest.mark.system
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


def burst(app, keys):
    """As a lagging link delivers them: all before the first is handled."""
    for key in keys:
        app.post_message(Key(key, {"slash": "/", "space": " "}.get(key, key if len(key) == 1 else None)))


@pytest.mark.system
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


async def test_a_screen_last_seen_in_the_past_is_not_shown_as_the_present(served):
    send_host(served, "a", 61, start=now() - HOUR, fails=[(50, 99)])
    served.client.analyze()
    async with Dashboard(served.client, at=now() - 30 * MINUTE).run_test() as pilot:
        await pilot.press("2")
        await shown(pilot, "● ok")
        await pilot.press("1", "n")
        await shown(pilot, "0 of 2 GPUs usable")
        served.__exit__()
        await pilot.press("2")
        assert "● ok" not in await shown(pilot, "STALE")


@pytest.mark.system
async def test_screens_that_were_left_do_not_stay_in_memory(fleet):
    async def drawn_widgets_after_a_visit():
        await pilot.press("2")
        await shown(pilot, "gpu002")
        await pilot.press("enter")
        await shown(pilot, "› gpu002", "✖ unavailable")
        await pilot.press("escape")
        await shown(pilot, "worst first")
        gc.collect()
        return sum(type(one).__name__ == "StylesCache" for one in gc.get_objects())

    async with Dashboard(fleet.client).run_test() as pilot:
        counts = [await drawn_widgets_after_a_visit() for _ in range(5)]
        # The screen that was just left may not have gone yet.
        assert 0 < min(counts[3:]) <= max(counts[:2])


async def test_a_step_back_leaves_the_present_even_as_a_minute_begins(served):
    async with Dashboard(served.client).run_test() as pilot:
        minute = now() // MINUTE * MINUTE
        pilot.app._collectors_time = lambda: minute + 1
        pilot.app.action_step(-1)
        assert pilot.app.freshness.wanted_at == minute - MINUTE
