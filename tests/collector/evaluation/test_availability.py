import json
import random

import pytest

from bench import availability_trace
from fleetview import FleetviewError
from fleetview_analysis.model import periods
from fleetview_core.catalog.events import EventKind
from fleetview_core.config.settings import PoolSettings
from fleetview_core.model import wire
from fleetview_core.model.facts import Reading
from fleetview_core.util.times import DAY, MINUTE, SECOND, now
from tests.rig.facts import gpus, readings
from tests.rig.fleets import at, between, card, milestone, period_of, send_host, xid_at
from tests.rig.programs import eventually
from tests.rig.served import Served

OLD, NEW = [(0, "570.86")], [(0, "570.86"), (40, "580.95")]


def availability(served, first, last, **more):
    served.client.analyze()
    return served.client.availability(**between(first, last), **more)


def test_gpu_seconds_by_state_and_by_each_grouping(served):
    send_host(served, "a", 100, fails=[(50, 60)], drivers=NEW, pool="train")
    send_host(served, "b", 100, silent=[(20, 40)], drivers=OLD, pool="infer", model="NVIDIA L4")
    found = availability(served, 0, 100)
    assert [found[f"{state}_seconds"] for state in ("available", "unavailable", "unknown")] == [20400, 1200, 2400]
    assert (found["availability"], found["usable"]) == (pytest.approx(17 / 18), 0.85)
    assert (found["failures"], found["mttr_seconds"], found["mtbf_seconds"]) == (2, 600, 10200)
    for by, expected in {
        "pool": ["train", "infer"],
        "host": ["a", "b"],
        "model": ["NVIDIA H100 80GB HBM3", "NVIDIA L4"],
        "cause": ["cuda-unavailable", "host-silent"],
        "driver": ["580.95", "570.86"],
    }.items():
        groups = availability(served, 0, 100, by=by)["groups"]
        assert [(g["group"], g["unavailable_seconds"], g["unknown_seconds"]) for g in groups] == [
            (expected[0], 1200, 0),
            (expected[1], 0, 2400),
        ]
    text = served.command("availability", "--since", "2026-03-01T00:00Z", "--until", "2026-03-01T01:40Z").output
    assert "94.444% available; 0.3 GPU-hours lost" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.slow
def test_late_data_turns_unknown_time_into_what_it_was(served):
    send_host(served, "a", 100, silent=[(20, 40)])
    assert availability(served, 0, 100)["collector_down_seconds"] == 2400
    send_host(served, "b", 100)
    assert (availability(served, 0, 100)["collector_down_seconds"], len(served.incidents(all=True))) == (0, 1)
    send_host(served, "a", 40, since=20, fails=[(30, 35)])
    found = availability(served, 0, 100)
    assert (found["unknown_seconds"], found["unavailable_seconds"]) == (0, 600)


def test_an_empty_fleet_has_no_percentage(served):
    assert json.loads(served.command("availability", "--json").output)["availability"] is None
    assert "No live host" in served.command("availability").output
    with pytest.raises(FleetviewError, match="It takes: pool, host"):
        served.client.availability(by="rack")


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.slow
def test_day_by_day_gives_what_a_fresh_start_finds(served, seed):
    chance, day = random.Random(seed), 1440

    def periods(count):
        return [(start, start + chance.choice([60, 240, 2000])) for start in chance.sample(range(120, 8 * day), count)]

    plans = {f"h{n}": {"fails": periods(3), "silent": periods(1)} for n in range(4)}
    for first in [0, 1, 2, 4, 5, 6, 3, 7]:
        for host, plan in plans.items():
            events = [xid_at(first * day + 7, 0, 119), milestone(first * day + 200)] if chance.random() < 0.2 else []
            send_host(served, host, (first + 1) * day, since=first * day, step=30, events=events, **plan)
        served.client.analyze()

    def state():
        served.client.analyze()
        incidents = served.client.query("SELECT cause, hosts, opened, closed FROM incidents ORDER BY ALL")
        return incidents, served.client.query("FROM availability ORDER BY ALL")

    before = state()
    served.restart(replay=True)
    assert state() == before
    assert len(before[0]) > 10


@pytest.mark.slow
def test_a_drop_names_its_hosts_its_cause_and_the_upgrade(served):
    for number in range(16):
        upgraded, events = number < 5, [milestone(39)] if number < 5 else []
        fails = [(60, 999)] * (number < 4)
        send_host(served, f"gpu{number:02}", 80, fails=fails, drivers=NEW if upgraded else OLD, events=events)
    drop, *children = [one for one in served.incidents() if one["cause"] != "config-drift"]
    assert (drop["cause"], drop["hosts"], period_of(drop)) == (
        "availability-drop",
        ["gpu00", "gpu01", "gpu02", "gpu03"],
        (60, None),
    )
    assert drop["summary"] == (
        "4 hosts lost 8 of the fleet's 32 GPUs, all to cuda-unavailable. "
        "4 of 5 hosts on driver 580.95 failed; 0 of 11 on 570.86; the upgrade was 20 minutes earlier"
    )
    assert [(one["cause"], one["parent"]) for one in children] == [("cuda-unavailable", drop["id"])] * 4
    assert [change["summary"] for change in children[0]["changes"]] == [
        "driver.version went from 570.86 to 580.95, 20 minutes earlier",
        "Rebooted, 21 minutes earlier",
    ]
    shown = [problem["cause"] for problem in served.client.status()["problems"]]
    assert shown[0] == "availability-drop"
    assert "cuda-unavailable" not in shown
    assert served.client.status(cause="cuda-unavailable")["problems"][0]["incidents"] == 4
    assert served.client.host("gpu01")["incidents"][0]["id"] == drop["id"]

    served.restart(replay=True)
    for number in range(16):
        send_host(served, f"gpu{number:02}", 100, since=80)
    (closed,) = served.incidents(all=True, cause="availability-drop")
    assert (closed["id"], period_of(closed)) == (drop["id"], (60, 80))


def test_a_drop_of_silent_hosts_is_retracted_when_their_backlog_arrives(served):
    for number in range(6):
        send_host(served, f"h{number}", 60, silent=[(30, 50)] * (number < 3))
    (drop,) = served.incidents(all=True, cause="availability-drop")
    assert (drop["summary"], period_of(drop)) == ("3 hosts stopped reporting, with 6 of the fleet's 12 GPUs", (30, 50))
    for number in range(3):
        send_host(served, f"h{number}", 50, since=30)
    assert served.incidents(all=True) == []


@pytest.mark.slow
def test_flapping_is_one_incident_and_a_single_failed_reading_is_none(served):
    for number in range(4):
        send_host(served, f"flap{number}", 120, fails=[(20, 23), (26, 29), (33, 36)])
        send_host(served, f"blip{number}", 120, fails=[(70, 71)])
    found = served.incidents(all=True)
    assert sorted((one["cause"], period_of(one)) for one in found) == [
        ("availability-drop", (20, 36)),
        *[("cuda-unavailable", (20, 36))] * 4,
    ]
    assert availability(served, 0, 120)["unavailable_seconds"] == 8 * 10 * 60


def test_an_incident_lists_only_what_changed_just_before_it(served):
    events = [milestone(-600), milestone(55, EventKind.SYSTEMD_RELOAD), milestone(70)]
    send_host(served, "a", 80, fails=[(60, 65)], drivers=[(-900, "1"), (-800, "2"), (75, "3")], events=events)
    (incident,) = served.incidents(all=True, cause="cuda-unavailable")
    assert [(change["kind"], change["summary"]) for change in incident["changes"]] == [
        ("systemd-reload", "systemd reloaded, 5 minutes earlier")
    ]


def test_declared_hosts_and_gpus_show_before_they_ever_report(tmp_path):
    pools = {"train": PoolSettings(hosts="gpu[1-2]", gpus=4)}
    with Served(tmp_path, pool=pools) as served:
        served.send("gpu1", gpus=gpus(3), readings=readings([0, 1, 2], 0, 60, start=now() - 55 * SECOND))
        (short,) = served.incidents()
        assert (short["cause"], short["hosts"]) == ("gpu-lost", ["gpu1"])
        assert "3 of the 4 GPUs" in short["summary"]
        status = served.client.status()
        assert status["gpus"] == status["gpus"] | {"total": 8, "available": 3, "unavailable": 1, "unknown": 4}
        assert [(host["pool"], host["last_seen"]) for host in served.client.hosts(hosts="gpu2")] == [("train", None)]
    with Served(tmp_path) as served:
        assert (served.incidents(), [host["host"] for host in served.client.hosts()]) == ([], ["gpu1"])


def test_a_host_in_two_pools_is_refused(tmp_path):
    with pytest.raises(FleetviewError, match="gpu2 in two pools"):
        Served(tmp_path, pool={"a": PoolSettings("gpu[1-2]"), "b": PoolSettings("gpu[2-3]")}).__enter__()


@pytest.mark.slow
def test_an_autoscaled_pools_hosts_leave_without_alarm_and_may_return(tmp_path):
    with Served(tmp_path, pool={"spot": PoolSettings(autoscaled=True, expire_after=600)}) as served:
        send_host(served, "stays", 100, pool="fixed")
        for number in range(4):
            send_host(served, f"spot{number}", 30, pool="spot", fails=[(25, 30)] * (number == 0))
        send_host(served, "spot1", 100, since=70, pool="spot")
        assert [(one["cause"], period_of(one)) for one in served.incidents(all=True)] == [
            ("cuda-unavailable", (25, 30))
        ]
        found = availability(served, 0, 100)
        assert (found["available_seconds"] / 120, found["unknown_seconds"]) == (100 + 25 + 3 * 30 + 30, 0)
        assert [host["host"] for host in served.client.hosts()] == ["stays"]


@pytest.mark.slow
def test_the_jobs_run_unasked(served):
    start = now() - 5 * MINUTE
    for number in range(4):
        values = [
            Reading(card(number, 0), at(m, start), {"cuda_available": int(m < 3 or not number)}) for m in range(6)
        ]
        served.send(f"h{number}", interval=MINUTE, readings=values)
    assert eventually(lambda: served.client.incidents(cause="availability-drop"))[0]["hosts"] == ["h1", "h2", "h3"]


@pytest.mark.slow
def test_the_published_fault_trace_is_accounted_for(corpus, tmp_path):
    events = json.loads((corpus / "fleet-traces/infinitehbd/fault_trace.json").read_text())
    end = availability_trace.START + round(events[-1]["event_time"] * DAY)
    busiest = sorted(availability_trace.outages(events).items(), key=lambda item: -len(item[1]))[:20]
    with Served(tmp_path) as served:
        for node, down in busiest:
            served.request("POST", wire.METRICS_PATH, availability_trace.request(node, down, end))
        served.client.analyze()
        lost = served.client.availability()["unavailable_seconds"]
    assert lost == pytest.approx(sum(periods.length(down) for _, down in busiest) / SECOND, abs=1)


def test_an_inventory_that_comes_before_any_reading_adds_no_time(served):
    send_host(served, "a", 0, events=[milestone(-50_000)])
    served.client.analyze()
    send_host(served, "a", 10)
    assert availability(served, -60_000, 10)["usable"] == 1
