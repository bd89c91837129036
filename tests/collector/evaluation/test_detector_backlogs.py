"""Detectors deal with the present at once, and with the past from a stored backlog. Times are days from `START`."""

import asyncio
import contextlib
import random
import threading

import pytest

from fleetview_collector.store.state import configurations
from fleetview_core.catalog.causes import Severity
from fleetview_core.catalog.xids import Override
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.util.times import DAY
from tests.rig.facts import START, boot, xid
from tests.rig.fleets import card
from tests.rig.history import Aging, D

HOSTS = "abcdef"
FOUND = f"""SELECT job, cause, state, (opened - {START}) // {DAY}, closed, list_sort(hosts), list_sort(children)
    FROM incident WHERE job IN ('drops', 'xids', 'offenders') AND state != 'retracted' ORDER BY ALL"""
OTHER_RULES = {"xid": {999: Override(severity=Severity.WARNING)}}


@pytest.fixture
def fleet(tmp_path):
    with contextlib.closing(Aging(tmp_path)) as made:
        yield made


def outage(day):
    return [xid(day * D + 60, 0, 79), boot(day * D + 3600)]


def outage_days(fleet):
    return [day for job, _, _, day, *_ in fleet.rows(FOUND) if job == "drops"]


def test_the_present_comes_first_and_a_restart_goes_on_with_the_past(fleet):
    for host in HOSTS:
        fleet.live(host, 0, 30, events=[*outage(3), *outage(15), *outage(29)] * (host in "abcd"))
    asyncio.run(fleet.collector.evaluation.catch_up(replay=False))
    assert outage_days(fleet) == [29]
    fleet.restart()
    fleet.analyse()
    assert (outage_days(fleet), fleet.collector.errors()) == ([3, 15, 29], [])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_step_by_step_with_late_events_and_restarts_gives_what_a_replay_finds(fleet, seed):
    chance = random.Random(seed)
    for first in range(0, 40, 4):
        day, struck = (
            chance.choice([first + 1, chance.randrange(1, first + 3)]),
            chance.sample(HOSTS, chance.randrange(6)),
        )
        for host in HOSTS:
            fleet.live(host, first, first + 4, events=outage(day) * (host in struck))
            if chance.random() < 0.3:
                fleet.live(host, 0, 0, events=[xid(first * D + 9000, 0, 119), boot(first * D + 12000)])
        fleet.analyse()
        if chance.random() < 0.3:
            fleet.restart()
    before = fleet.rows(FOUND)
    fleet.rows("DELETE FROM incident WHERE job IN ('drops', 'xids', 'offenders')")
    fleet.restart(**OTHER_RULES)
    fleet.analyse()
    assert (fleet.rows(FOUND), fleet.collector.errors()) == (before, [])
    assert len(before) > 2


def test_each_xid_gets_the_job_of_its_time_however_long_that_has_run(fleet):
    def job(day, name):
        return Snapshot(Topic.PROCESSES, card("a", 0), START + day * DAY, {"list": [{"pid": 7, "slurm_job": name}]})

    events = [xid(day * D + 60, 0, 13, "pid=7, name=x") for day in (1, 10, 50, 59)]
    fleet.live("a", 0, 60, events=events, snapshots=[job(0, "1"), job(5, "2"), job(58, "3")])
    asyncio.run(fleet.collector.evaluation.catch_up(replay=False))
    assert [name[-1] for (name,) in fleet.rows("SELECT job FROM event_owner ORDER BY logged")] == ["1", "2", "2", "3"]


def test_one_hosts_configuration_does_not_wait_for_the_fleets(fleet, monkeypatch):
    def held_up(self, cursor, hosts, load=configurations.ConfigCache._load):
        if len(hosts) > 1:
            reached.set()
            released.wait()
        return load(self, cursor, hosts)

    for host in "ab":
        fleet.live(host, 0, 1, config={0: {"driver.version": host}})
    reached, released, snapshot = threading.Event(), threading.Event(), fleet.collector.store.snapshot
    monkeypatch.setattr(configurations, "MANY_HOSTS", 1)
    monkeypatch.setattr(configurations.ConfigCache, "_load", held_up)
    everyone = threading.Thread(target=snapshot.configs, args=[fleet.database.cursor()])
    everyone.start()
    try:
        assert reached.wait(30)
        [config] = snapshot.configs(fleet.database.cursor(), [snapshot.registry.hosts["b"]])
    finally:
        released.set()
        everyone.join()
    assert config.setting("driver.version").value == "b"
