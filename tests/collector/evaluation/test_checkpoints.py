"""A restart resumes from checkpoints, changed rules are replayed, and a diagnosis reads only what it must."""

import random

import pytest

from fleetview_collector.evaluation import diagnosis, replay
from fleetview_collector.evaluation.diagnosis import Diagnoser
from fleetview_collector.store.state import histories
from fleetview_core.catalog.causes import Severity
from fleetview_core.catalog.xids import Override
from fleetview_core.config.settings import PoolSettings
from fleetview_core.util.times import DAY, HOUR, SECOND
from tests.rig.facts import START, boot, xid

HOURS, DAYS = 3600, 86400
HARMLESS_119 = {119: Override(severity=Severity.INFO)}
INCIDENTS = "SELECT host, episode FROM incident WHERE job = 'host' AND state != 'retracted' ORDER BY ALL"


@pytest.fixture
def loads(monkeypatch):
    """Each host whose history is read, and from when."""
    seen, load = [], histories.load

    def noting(cursor, since):
        seen.extend((host.name, at) for host, at in since.items())
        return load(cursor, since)

    monkeypatch.setattr(histories, "load", noting)
    return seen


def send_mended_fault(fleet, host, card, **more):
    fleet.send(host, [card], 0, 5 * DAYS, [xid(HOURS, card, 119), boot(2 * HOURS)], every=HOURS, **more)


async def test_a_restart_reads_no_history_and_knows_what_it_knew(fleet, loads):
    send_mended_fault(fleet, "a", 0)
    fleet.send("b", [1], 0, 5 * DAYS, [xid(5 * DAYS - HOURS, 1, 119)], every=HOURS)
    assert await fleet.open_incidents() == {("b", "gsp-timeout")}
    before = fleet.collector.store.snapshot.evaluations
    loads.clear()
    fleet.restart()
    resumed = fleet.collector.store.snapshot
    assert (resumed.is_evaluated, resumed.evaluations) == (True, before)
    assert (await fleet.open_incidents(), loads) == ({("b", "gsp-timeout")}, [])


async def test_a_checkpoint_that_cannot_be_read_is_made_again(fleet, loads):
    send_mended_fault(fleet, "a", 0)
    await fleet.open_incidents()
    fleet.rows("""UPDATE host_evaluation SET state = '{"expected": "many"}'""")
    loads.clear()
    fleet.restart()
    assert not fleet.collector.store.snapshot.is_evaluated
    await fleet.open_incidents()
    assert (loads, fleet.collector.store.snapshot.evaluations["a"].expected) == ([("a", 0)], 1)


async def test_a_crash_between_the_state_runs_and_the_diagnosis_hides_no_fault(fleet, monkeypatch):
    fleet.send("a", [0], 0, 110)
    await fleet.open_incidents()
    fleet.send("a", [0], 110, 200, remap_failed=1)
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(Diagnoser, "diagnose", lambda *_: 1 / 0)
        await fleet.open_incidents()
    fleet.restart()
    assert await fleet.open_incidents() == {("a", "gpu-memory-fault")}


async def test_changed_rules_are_replayed_newest_first_and_a_restart_goes_on_from_there(fleet, loads, monkeypatch):
    monkeypatch.setattr(replay, "HOSTS_AT_ONCE", 1)
    send_mended_fault(fleet, "a", 0)
    fleet.send("b", [1], 0, 5 * DAYS, [xid(5 * DAYS - HOURS, 1, 119)], every=HOURS)
    await fleet.open_incidents()
    loads.clear()
    fleet.restart(xid=HARMLESS_119)
    await fleet.collector.evaluation.start()
    assert [(host, at > START + 3 * DAY) for host, at in loads] == [("b", True), ("a", True)]
    assert (fleet.shown, [host for host, _ in fleet.rows(INCIDENTS)]) == (set(), ["a"])
    assert "the history of 2 hosts has yet to be diagnosed again" in fleet.collector.errors()[0]
    await fleet.collector.evaluation._replay_step()
    loads.clear()
    fleet.restart(xid=HARMLESS_119)
    await fleet.open_incidents()
    assert ({host for host, _ in loads}, fleet.rows(INCIDENTS), fleet.collector.errors()) == ({"a"}, [], [])


async def test_going_back_to_the_old_rules_half_way_brings_back_what_the_new_ones_withdrew(fleet):
    fleet.send("a", [0], 0, 5 * DAYS, [xid(2 * DAYS, 0, 119)], every=HOURS)
    await fleet.open_incidents()
    fleet.restart(xid=HARMLESS_119)
    await fleet.collector.evaluation.diagnose()
    await fleet.collector.evaluation._replay_step()
    assert fleet.shown == set()
    fleet.restart()
    assert await fleet.open_incidents() == {("a", "gsp-timeout")}


async def test_a_change_to_one_pool_replays_only_its_hosts(fleet, loads):
    send_mended_fault(fleet, "a", 0, pool="small")
    send_mended_fault(fleet, "b", 1, pool="large")
    await fleet.open_incidents()
    loads.clear()
    fleet.restart(pool={"large": PoolSettings(gpus=2)})
    assert await fleet.open_incidents() == {("b", "gpu-lost")}
    assert {host for host, _ in loads} == {"b"}


async def test_a_replay_in_a_worker_process_finds_the_same(fleet, monkeypatch):
    send_mended_fault(fleet, "a", 0)
    await fleet.open_incidents()
    before = fleet.rows(INCIDENTS)
    fleet.restart(xid=HARMLESS_119)
    await fleet.open_incidents()
    monkeypatch.setattr(diagnosis, "MANY_FACTS", 0)
    monkeypatch.setattr("fleetview_analysis.diagnosis.diagnose.diagnose", lambda *_: 1 / 0)
    fleet.restart()
    await fleet.open_incidents()
    assert (fleet.rows(INCIDENTS), fleet.collector.errors()) == (before, [])


@pytest.mark.parametrize("cards", [[0], [0, 1]])
async def test_a_chain_of_incidents_is_not_read_back_to_its_first(fleet, loads, cards):
    """An Xid 13 every 40 minutes. On two GPUs in turn, there is no moment without an open incident."""
    times = range(0, 5 * DAYS, 2400 // len(cards))
    events = [xid(at, cards[number % len(cards)], 13) for number, at in enumerate(times)]
    fleet.send("a", cards, 0, 5 * DAYS, events, every=1200)
    await fleet.open_incidents()
    loads.clear()
    fleet.send("a", cards, 5 * DAYS, 5 * DAYS + 1200, [xid(5 * DAYS, 0, 13)], every=1200)
    await fleet.collector.evaluation.diagnose()
    [(_, start)] = loads
    assert fleet.now - start < DAY + 3 * HOUR
    assert len(fleet.rows(INCIDENTS)) == len(events) + 1


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
async def test_step_by_step_with_restarts_gives_what_a_replay_finds(fleet, seed):
    chance, step, every = random.Random(seed), 12 * HOURS, 600
    order, states = list(range(14)), [{}] * 4 + [{"remap_pending": 1}, {"nvml_error": 15}, {"cuda_available": 0}]
    order.insert(chance.randrange(8, 14), order.pop(chance.randrange(1, 5)))
    for number in order:
        for host, cards in (("a", [0, 1]), ("b", [2, 3])):
            first, last = number * step, (number + 1) * step
            times = sorted(chance.sample(range(first, last - every), chance.choice([0, 3, 30])))
            events = [xid(at, chance.choice(cards), chance.choice([13] * 20 + [31, 45, 79, 94, 119])) for at in times]
            events += [boot(chance.randrange(first, last - every))] * (chance.random() < 0.3)
            change, resumed = sorted(chance.choices(range(first + every, last, every), k=2))
            fleet.send(host, cards, first, change, every=every)
            fleet.send(host, cards, chance.choice([change, resumed]), last, events, every, **chance.choice(states))
        await fleet.collector.evaluation.diagnose(thorough=True)
        if chance.random() < 0.15:
            fleet.restart()
    fleet.now += 60 * SECOND
    await fleet.collector.evaluation.diagnose(thorough=True)
    before = fleet.rows(INCIDENTS), fleet.rows("FROM availability ORDER BY ALL")
    fleet.rows("DELETE FROM host_evaluation")
    fleet.restart()
    await fleet.collector.evaluation.diagnose(thorough=True)
    assert fleet.rows(INCIDENTS) == before[0]
    assert fleet.rows("FROM availability ORDER BY ALL") == before[1]
    assert len(before[0]) > 50
