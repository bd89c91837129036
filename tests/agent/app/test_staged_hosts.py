"""The agent and a collector, on a host in the states of tests/cli/test_real_hosts.py."""

import pytest

from tests.rig.programs import causes, usable


def counts(**expected):
    return lambda host: {state: host["gpu_counts"][state] for state in expected} == expected


@pytest.mark.slow
def test_a_host_that_is_short_of_a_gpu_from_the_first_day(machine, watch):
    machine.plug(*range(4))
    machine.show([0, 1, 3])
    until = watch(interval=0.2)
    host = until(causes("gpu-lost"))
    assert (host["gpu_counts"]["total"], host["gpu_counts"]["available"]) == (4, 3)
    assert host["incidents"][0]["subjects"][0]["pci"] == machine.pci(2)
    machine.show(range(4))
    assert until(lambda host: counts(total=4, available=4)(host) and causes()(host))["state"] == "ok"
    # Once it has been named, the card keeps its name while it is missing.
    machine.show([])
    host = until(counts(total=4, unavailable=4))
    assert sorted(host["incidents"][0]["gpus"]) == sorted(map(machine.uuid, range(4)))


@pytest.mark.slow
def test_a_slow_start_is_no_hang_and_dead_links_are_told_at_once(machine, watch, served):
    machine.script({"nvmlInit.delay": 1500})
    until = watch(driver_timeout=0.5)
    until(usable(4))
    machine.set(nvlink_active=0)
    assert until(causes("nvlink-fault"))["gpu_counts"]["unavailable"] == 4
    assert served.incidents(all=True, cause="driver-hung") == []


@pytest.mark.slow
def test_a_host_without_libcuda_is_unknown(machine, watch, served):
    machine.remove_cuda()
    host = watch()(lambda host: counts(unknown=4)(host) and host["blind_spots"])
    assert (host["state"], host["sources"]["cuda"]) == (
        "unknown",
        "not checked: libcuda.so.1 is not on the library path",
    )
    served.client.analyze()
    states = served.client.query("SELECT DISTINCT state, cause FROM availability WHERE until IS NULL")
    assert states == [{"state": "unknown", "cause": "cuda-not-checked"}]


@pytest.mark.slow
def test_a_driver_that_never_starts_is_hung_at_the_second_try(machine, watch):
    machine.script({"nvmlInit.delay": 60_000})
    assert watch(start_timeout=0.3, interval=0.2)(causes("driver-hung"))["state"] == "critical"
