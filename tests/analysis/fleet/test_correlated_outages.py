import random
from collections import Counter
from math import comb

import pytest

from fleetview_analysis.diagnosis.changes import Milestone
from fleetview_analysis.fleet import attribution, correlated_outage
from fleetview_analysis.fleet.capacity_loss import FleetHost, FleetSizes, Headcounts
from fleetview_analysis.model.configuration import HostConfig
from fleetview_analysis.model.incidents import Impact, Incident
from fleetview_core.catalog import causes
from fleetview_core.catalog.events import EventKind
from tests.rig.fleets import at

DAY = 1440


def loss(host, since, until=None, cause=causes.CUDA_UNAVAILABLE, gpus=8):
    period = at(since), None if until is None else at(until)
    impacts = [Impact(f"g{n}", None, *period, True) for n in range(gpus)]
    impacts = [Impact(None, None, *period, False)] if cause == causes.HOST_SILENT else impacts
    return Incident(f"h{host}", cause.id, cause.severity, cause.owner, "confirmed", *period, impacts, "", [], "", False)


def found(hosts, losses, pool=lambda host: None):
    members = {f"h{host}": FleetHost(pool(host), 8, at(0)) for host in range(hosts)}
    return [
        (sorted(int(name[1:]) for name in outage.hosts), outage.opened, outage.closed)
        for outage in correlated_outage.find(
            FleetSizes(Headcounts(members), {str(n): one for n, one in enumerate(losses)})
        )
    ]


def test_three_hosts_are_a_outage_and_two_are_not():
    assert found(8, [loss(host, 60, 90) for host in (1, 2)]) == []
    assert found(8, [loss(host, 60 + host, 90) for host in (1, 2, 3)]) == [([1, 2, 3], at(61), at(90))]


def test_not_reporting_hosts_count_and_a_dark_rack_shows_in_a_large_fleet():
    assert found(8, [loss(1, 60), loss(2, 60), loss(3, 61, cause=causes.HOST_SILENT)]) == [([1, 2, 3], at(60), None)]
    assert found(2000, [loss(host, 60, cause=causes.HOST_SILENT) for host in range(8)])[0][0] == list(range(8))


def test_a_gradual_fall_is_one_outage_from_its_first_host():
    losses = [loss(host, 600 + 180 * host) for host in range(12)]
    assert found(100, losses) == [(list(range(12)), at(600), None)]


def test_a_small_pool_has_its_own_measure():
    losses = [loss(host, 600 + 180 * host) for host in range(3)]
    assert found(500, losses) == []
    assert len(found(500, losses, pool=lambda host: "small" if host < 10 else "large")) == 1


def test_flapping_is_one_outage_and_a_later_one_is_another():
    losses = [loss(host, start, start + 5) for host in range(4) for start in (60, 75, 90, 600)]
    assert [one[1:] for one in found(16, losses)] == [(at(60), at(95)), (at(600), at(605))]


def test_what_was_broken_from_the_start_or_long_before_is_no_part_of_it():
    chronic = [loss(host, 0) for host in range(4)] + [loss(9, 30, cause=causes.GPU_LOST, gpus=1)]
    assert found(16, chronic) == []
    assert found(16, [*chronic, *(loss(host, 300) for host in (5, 6, 7))]) == [([5, 6, 7], at(300), None)]


def test_two_dead_hosts_and_a_stray_gpu_are_not_a_outage():
    assert found(32, [loss(1, 60), loss(2, 300), loss(3, 900, cause=causes.GPU_LOST, gpus=1)]) == []


def test_a_large_fleets_ordinary_wear_is_not_a_outage_but_an_outage_in_it_is():
    chance, wear = random.Random(1), []
    for _ in range(2000 * 30 // 60):
        since = chance.uniform(1, 30 * DAY)
        cause = chance.choice([causes.GPU_LOST, causes.HOST_SILENT, causes.GSP_TIMEOUT])
        wear.append(loss(chance.randrange(2000), since, since + chance.expovariate(1 / DAY), cause))
    assert found(2000, wear) == []
    ((hosts, _, closed),) = found(2000, wear + [loss(host, 20 * DAY + host / 10, 21 * DAY) for host in range(40)])
    assert (set(hosts) >= set(range(40)), len(hosts) < 43, closed) == (True, True, at(21 * DAY))


def fleet(size, **keys):
    configs = [HostConfig(f"h{host}", keys.get("pool", lambda _: None)(host)) for host in range(size)]
    for host, config in enumerate(configs):
        config.note(
            "", at(0), {"driver.version": "570.86", "kernel.release": keys.get("kernel", lambda _: "6.8")(host)}
        )
    return configs


def test_the_upgrade_is_named_with_its_counts():
    configs = fleet(128)
    for config in configs[:16]:
        config.note("", at(100), {"driver.version": "580.95", "cuda.version": "13.0"})
    began = {f"h{host}": at(120) for host in range(14)}
    boots = {f"h{host}": [Milestone(at(99), EventKind.BOOT)] for host in range(16)}
    assert attribution.explain(began, configs, boots).sentence("failed") == (
        "14 of 16 hosts on driver 580.95 failed; 0 of 112 on 570.86; the upgrade was 20 minutes earlier"
    )


def test_nothing_is_said_of_hosts_hit_at_random():
    chance, said = random.Random(2), 0
    for _ in range(200):
        configs = fleet(40, kernel=lambda _: chance.choice("aab"))
        for config in chance.sample(configs, 12):
            config.note("", at(10), {"driver.version": "580.95"})
        began = {config.host: at(60) for config in chance.sample(configs, chance.randrange(3, 12))}
        said += attribution.explain(began, configs, {}) is not None
    assert said <= 4


def test_another_pools_kernel_is_no_suspect():
    configs = fleet(100, pool=lambda host: f"p{host < 10}", kernel=lambda host: f"k{host < 10}")
    assert attribution.explain({f"h{host}": at(60) for host in range(8)}, configs, {}).key == "pool"


def test_a_reload_is_named():
    reloads = {f"h{host}": [Milestone(at(58), EventKind.SYSTEMD_RELOAD)] for host in range(5)}
    assert attribution.explain(dict.fromkeys(reloads, at(60)), fleet(30), reloads).sentence("failed") == (
        "5 of 5 hosts where systemd had just reloaded failed; 0 of 25 others; the reload was 2 minutes earlier"
    )


def test_a_outage_that_lingers_does_not_swallow_the_next_outage():
    dark = [loss(host, 60, None if host < 3 else 90, causes.HOST_SILENT) for host in range(12)]
    assert [one[0] for one in found(24, dark + [loss(host, DAY) for host in range(3, 12)])] == [
        list(range(12)),
        list(range(3, 12)),
    ]


def test_other_causes_in_other_pools_are_other_outages():
    losses = [loss(host, 20) for host in range(4)] + [loss(host, 21, 50, causes.HOST_SILENT) for host in range(10, 16)]
    assert len(found(20, losses, pool=lambda host: f"p{host // 10}")) == 2


def test_a_rollout_that_breaks_every_host_is_named():
    configs = fleet(24)
    for host, config in enumerate(configs):
        config.note("", at(60 + 10 * host), {"driver.version": "580.95"})
    assert attribution.explain({f"h{host}": at(65 + 10 * host) for host in range(24)}, configs, {}).sentence(
        "failed"
    ) == (
        "Half way through, 12 of 12 hosts on driver 580.95 failed; 0 of 12 on 570.86; the upgrade was 5 minutes earlier"
    )


@pytest.mark.parametrize(
    ("hosts", "holders", "hit", "others_hit"), [(128, 16, 14, 0), (40, 12, 5, 1), (9000, 300, 60, 15)]
)
def test_the_chance_of_a_split_is_that_of_fishers_exact_test(hosts, holders, hit, others_hit):
    sets = (frozenset(map(str, range(count))) for count in (hit, holders))
    split = attribution.Attribution("key", "value", *sets, others_hit, Counter(other=hosts - holders), [], 0)
    every = hit + others_hit
    ways = sum(comb(holders, n) * comb(hosts - holders, every - n) for n in range(hit, every + 1))
    assert attribution._chance(split) == pytest.approx(ways / comb(hosts, every), rel=1e-6, abs=0)


def test_the_quick_look_for_a_recent_change_misses_none():
    chance, outcomes = random.Random(5), Counter()
    for _ in range(300):
        configs = fleet(30)
        changed = chance.sample(configs, chance.choice([0, 4, 8, 30]))
        for config in changed:
            config.note("", at(chance.choice([10, 20 * DAY])), {"driver.version": "580.95"})
        hit = {
            one.host: one for one in (*changed[: chance.choice([4, 30])], *chance.sample(configs, chance.randrange(4)))
        }
        began = {host: at(20 * DAY + chance.randrange(1, 60)) for host in hit}
        found = attribution.explain(began, configs, {})
        outcomes[bool(found and found.is_recent), attribution.may_follow_a_change(began, list(hit.values()), {})] += 1
    assert outcomes[True, False] == 0
    assert min(outcomes[True, True], outcomes[False, False]) > 20
