import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from fleetview_analysis.diagnosis.diagnose import diagnose
from fleetview_analysis.model import periods
from fleetview_analysis.model.history import History, Origin
from fleetview_analysis.model.incidents import Incident
from fleetview_core.catalog.nvml_codes import DriverState
from fleetview_core.catalog.xids import XidTable
from fleetview_core.model.facts import HostFacts
from fleetview_core.util.times import SECOND
from tests.rig.facts import START, boot, gpus, heartbeats, logged, pci, readings, uuid, verdict, xid

DAY = 86_400
DRIVER_LOAD = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.07"


def run(values=(), events=(), cards=None, origin=Origin.LIVE, watched=(), quiet_until=None):
    history = History.of(HostFacts("h", gpus=cards or gpus(4), readings=list(values), events=list(events)), origin)
    history.watched = [(START + first * SECOND, START + last * SECOND) for first, last in watched]
    history.quiet_until = quiet_until and START + quiet_until * SECOND
    return diagnose(history, XidTable())


def timeline(*arguments, **more):
    return [
        (e.cause, e.severity, (e.opened - START) // SECOND, e.closed and (e.closed - START) // SECOND)
        for e in run(*arguments, **more).incidents
    ]


def test_a_healthy_host_raises_nothing_and_needs_no_second_look():
    values = {"clock_reasons": 0x24, "pcie_width": 8, "pcie_max_width": 16, "fabric_state": 3, "fabric_status": 3}
    diagnosis = run(readings(range(4), 0, 900, **values) + heartbeats(0, 900), cards=gpus(4, "Tesla T4"))
    assert (diagnosis.incidents, diagnosis.look_again_at) == ([], None)


@pytest.mark.parametrize(
    ("key", "good", "bad", "cause", "severity"),
    [
        ("nvml_error", 0, 15, "gpu-lost", "critical"),
        ("nvml_error", 0, 999, "gpu-lost", "critical"),
        ("nvml_error", 0, 16, "gpu-fault", "critical"),
        ("ecc_uncorrected", 0, 2, "gpu-memory-fault", "critical"),
        ("remap_pending", 0, 1, "gpu-memory-fault", "critical"),
        ("remap_failed", 0, 1, "gpu-memory-fault", "critical"),
        ("retirement_pending", 0, 1, "gpu-memory-fault", "critical"),
        ("recovery_action", 0, 1, "gpu-fault", "critical"),
        ("recovery_action", 0, 3, "gpu-fault", "warning"),
        ("clock_reasons", 4, 0x88, "hw-slowdown", "critical"),
        ("pcie_width", 16, 8, "pcie-degraded", "warning"),
        ("nvlink_active", 18, 16, "nvlink-fault", "warning"),
        ("fabric_state", 3, 2, "fabric-manager", "critical"),
        ("fabric_health", 1, 2, "nvlink-fault", "critical"),
        ("cuda_available", 1, 0, "cuda-unavailable", "critical"),
    ],
)
def test_a_state_opens_at_its_first_bad_reading_and_closes_at_the_first_good(key, good, bad, cause, severity):
    values = readings(0, 0, 100, **{key: good}) + readings(0, 100, 400, **{key: bad}) + readings(1, 0, 600)
    assert timeline([reading for reading in values if reading.at < START + 400 * SECOND]) == [
        (cause, severity, 100, None)
    ]
    assert timeline(values + readings(0, 400, 600, **{key: good})) == [(cause, severity, 100, 400)]


@pytest.mark.parametrize(
    ("key", "good", "bad"),
    [("clock_reasons", 0, 8), ("pcie_width", 16, 1), ("fabric_state", 3, 2), ("cuda_available", 1, 0)],
)
def test_one_bad_reading_is_not_an_incident(key, good, bad):
    assert (
        timeline(
            readings(0, 0, 100, **{key: good})
            + readings(0, 100, 110, **{key: bad})
            + readings(0, 110, 300, **{key: good})
        )
        == []
    )


def test_flapping_slowdown_is_one_incident():
    values = [
        r
        for at in range(0, 600, 20)
        for r in readings(0, at, at + 10, clock_reasons=0x40) + readings(0, at + 10, at + 20, clock_reasons=0)
    ]
    assert timeline(values) == [("hw-slowdown", "critical", 0, None)]


def test_a_missing_value_does_not_clear_a_fault():
    assert timeline(readings(0, 0, 20, remap_failed=1) + readings(0, 20, 9000)) == [
        ("gpu-memory-fault", "critical", 0, None)
    ]


def test_a_link_that_narrows_to_save_power_is_fine():
    assert timeline(readings(0, 0, 100, pcie_width=16) + readings(0, 100, 900, pcie_width=4, performance_state=8)) == []


def test_a_link_narrow_from_the_start_is_judged_by_its_siblings():
    (incident,) = run(readings([0, 1, 2], 0, 100, pcie_width=16) + readings(3, 0, 100, pcie_width=8)).incidents
    assert (incident.cause, incident.finding()["gpus"]) == ("pcie-degraded", [uuid(3)])
    assert timeline(readings([0, 1], 0, 100, pcie_width=16) + readings([2, 3], 0, 100, pcie_width=8)) == []


def test_an_agent_that_can_read_no_gpu_blames_none():
    assert timeline(readings(range(4), 0, 50) + readings(range(4), 50, 300, nvml_error=999)) == []
    assert timeline(readings(range(4), 0, 50) + heartbeats(0, 50) + heartbeats(50, 300, DriverState.UNOBSERVABLE)) == []


def test_a_gpu_missing_after_a_reboot():
    values = readings(range(4), 0, 100) + heartbeats(0, 100) + readings([0, 1, 3], 400, 500) + heartbeats(400, 500)
    diagnosis = run(values)
    assert timeline(values) == [("gpu-lost", "critical", 400, None)]
    assert diagnosis.incidents[0].summary == f"GPU 2 ({pci(2)}): missing; the host shows 3 of its 4 GPUs"
    assert len(diagnosis.expected) == 4


def test_a_new_card_takes_the_old_ones_place_and_its_faults_leave_with_it():
    cards = [*gpus(2), replace(gpus(8)[7], pci=pci(1))]
    values = readings(0, 0, 900) + readings(1, 0, 100, remap_failed=1) + readings(7, 500, 900)
    assert timeline(values, cards=cards) == [
        ("gpu-memory-fault", "critical", 0, 500),
        ("gpu-lost", "critical", 100, 500),
    ]
    assert run(values, cards=cards).expected == [uuid(0), uuid(7)]


def test_a_hung_driver_is_one_incident_and_no_gpu_is_called_missing():
    values = readings(range(4), 0, 100) + heartbeats(0, 100) + heartbeats(100, 400, DriverState.HUNG)
    assert timeline(values) == [("driver-hung", "critical", 100, None)]
    assert len(run(values).incidents[0].finding()["gpus"]) == 4
    assert timeline(values + readings(range(4), 400, 500) + heartbeats(400, 500)) == [
        ("driver-hung", "critical", 100, 400)
    ]


def test_a_hang_that_is_over_is_not_swallowed_by_a_later_xid():
    beats = heartbeats(0, 100) + heartbeats(100, 120, DriverState.HUNG) + heartbeats(120, 200)
    assert timeline(readings(range(4), 0, 100) + readings(range(4), 120, 200) + beats, [xid(130, 3, 95)]) == [
        ("driver-hung", "critical", 100, 120),
        ("gpu-memory-fault", "critical", 130, None),
    ]


def test_silence_counts_only_while_someone_was_listening():
    values = readings(0, 0, 100) + readings(0, 500, 600)
    assert timeline(values, watched=[(0, 600)]) == [("host-silent", "warning", 100, 500)]
    assert timeline(values, watched=[(0, 100), (500, 600)]) == []
    assert timeline(values, watched=[(0, 100), (500, 700)], quiet_until=700) == [("host-silent", "warning", 600, None)]


def test_a_lost_gpu_and_all_that_follows_is_one_incident():
    events = [
        xid(95, 2, 79),
        logged(95, f"NVRM: GPU {pci(2)}: GPU has fallen off the bus."),
        xid(96, 2, 45),
        xid(97, 0, 74),
        xid(98, 1, 13),
        logged(107, "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48 LTSSM Fault Up"),
    ]
    values = readings([0, 1], 0, 300) + readings(2, 0, 100) + readings(2, 100, 300, nvml_error=15)
    (incident,) = run(values, events).incidents
    assert (incident.cause, incident.opened, incident.finding()["gpus"]) == ("gpu-lost", events[0].at, [uuid(2)])
    assert incident.evidence[0] == events[0].message and events[-1].message in incident.evidence
    assert timeline(values + readings(range(3), 600, 700, nvml_error=0), [*events, boot(550)]) == [
        ("gpu-lost", "critical", 95, 600)
    ]


def test_a_gpu_that_never_started_counts_as_expected():
    diagnosis = run(
        readings([0, 1], 100, 200), [logged(5, "NVRM: GPU 0000:99:00.0: RmInitAdapter failed! (0x62)")], cards=gpus(2)
    )
    assert diagnosis.expected == [uuid(0), uuid(1), "0000:99:00.0"]


def test_memory_xids_and_counters_fold_under_the_first():
    events = [xid(95, 0, 48), xid(95.1, 0, 171), xid(95.2, 0, 63), xid(95.3, 0, 94, count=9), xid(96, 0, 45)]
    values = readings(0, 0, 100, energy=900) + readings(0, 100, 300, ecc_uncorrected=1, remap_pending=1, energy=900)
    assert timeline(values, events) == [("gpu-memory-fault", "critical", 95, None)]
    reset = readings(0, 300, 400, ecc_uncorrected=0, remap_pending=0, energy=1)
    assert timeline(values + reset, events) == [("gpu-memory-fault", "critical", 95, 300)]


def test_application_xids_never_take_a_gpu_out_and_clear_when_quiet():
    events = [xid(at, 0, code, count=5000) for at in (10, 600) for code in (13, 43, 45, 31)]
    (incident,) = run(readings(0, 0, 3000), events).incidents
    assert (incident.owner, incident.closed) == ("application", START + 2400 * SECOND)
    assert not any(impact.critical for impact in incident.impacts)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([xid(1, 0, 45)], []),
        ([xid(1, 0, 45, "Ch 1 caused by previous Xid 149")], [("nvlink-fault", "critical")]),
        ([xid(1, 0, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 13")], []),
        ([xid(1, 0, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 13 (0x0409a0c2 0x00000008 0x00000001)")], []),
        ([xid(1, 0, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 1 (0x00000086 0x00000002)")], [("nvlink-fault", "critical")]),
        ([xid(1, 0, 145, "RLW_REMAP Nonfatal XC1 i0 Link 1 (0x00000004 0x00000001)")], [("nvlink-fault", "warning")]),
        ([xid(1, 0, 149, "NETIR_BER_EVENT Nonfatal XC0 i0 Link 03 (0x00086226 0x00000001)")], []),
        ([xid(1, 0, 149, "NETIR_BER_EVENT Nonfatal (0x00086226 0x1)"), verdict(2, 0, 1)], [("gpu-fault", "critical")]),
        ([xid(1, 0, 74, "NVLink: fatal error detected on link 1(0x40800001, 0x0, 0x0, 0x0, 0x0, 0x0, 0x0)")], []),
        (
            [xid(1, 0, 74, "NVLink: fatal error detected on link 1(0x1, 0x0, 0x10000, 0x0)")],
            [("nvlink-fault", "critical")],
        ),
        ([xid(1, 0, 159)], [("gpu-fault", "critical")]),
        ([xid(1, 0, 145, "Nonfatal"), xid(2, 0, 45, "caused by previous Xid 145")], [("nvlink-fault", "warning")]),
        ([xid(1, 0, 149, "NETIR Fatal XC0 i0 Link -1")], [("nvlink-fault", "critical")]),
        ([logged(1, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 11012, Single bit ECC errors")], []),
        (
            [logged(1, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 99999, Fatal, Link 3")],
            [("nvlink-fault", "critical")],
        ),
        ([xid(1, 0, 999)], [("gpu-fault", "warning")]),
        ([xid(1, 0, 94)], [("gpu-memory-fault", "warning")]),
        ([xid(1, 0, 94), verdict(2, 0, 1)], [("gpu-memory-fault", "critical")]),
        ([verdict(1, 0, 1), xid(1.5, 0, 119)], [("gsp-timeout", "critical")]),
        ([xid(1, 0, 31), verdict(2, 0, 1)], [("application-bug", "warning"), ("gpu-fault", "critical")]),
        ([xid(1, 0, 119), xid(7, 0, 119), xid(9, 0, 109), xid(9000, 0, 119)], [("gsp-timeout", "critical")]),
        ([xid(1, 0, 119), xid(20, 0, 79)], [("gsp-timeout", "critical"), ("gpu-lost", "critical")]),
        ([xid(1, 0, 79), xid(5000, 1, 79)], [("gpu-lost", "critical")] * 2),
    ],
)
def test_what_a_log_alone_gives(events, expected):
    assert [entry[:2] for entry in timeline(events=events, origin=Origin.RECORDING)] == expected


def test_the_drivers_verdict_outranks_the_table():
    assert "gpu-reset" in run(events=[xid(1, 0, 119)]).incidents[0].fix
    assert "reboot it" in run(events=[xid(1, 0, 119), verdict(2, 0, 2)]).incidents[0].fix
    assert timeline(events=[xid(1, 0, 119), verdict(2, 0, 1), verdict(60, 0, 0)]) == [
        ("gsp-timeout", "critical", 1, 60)
    ]


def test_a_reboot_verdict_takes_out_every_gpu_that_it_names():
    (incident,) = run(readings(range(4), 0, 20), [xid(11, 2, 79), *(verdict(12, gpu, 2) for gpu in range(4))]).incidents
    assert (incident.cause, len(incident.finding()["gpus"])) == ("gpu-lost", 4)
    assert incident.summary.startswith("GPU 2 ")


@pytest.mark.parametrize(
    ("later", "events", "closed"),
    [
        (readings(0, 400, 900), [], None),
        (readings(0, 400, 900), [boot(350)], 400),
        (readings(0, 100, 200, recovery_action=1) + readings(0, 200, 300, recovery_action=0), [], 200),
        (readings(0, 100, 4000, recovery_action=0), [], 3650),
        (readings(0, 2 * DAY, 2 * DAY + 10), [], 2 * DAY),
        (readings(0, 100, DAY + 900), [], None),
    ],
)
def test_how_a_logged_fault_clears(later, events, closed):
    assert timeline(readings(0, 0, 100) + later, [xid(50, 0, 119), *events]) == [
        ("gsp-timeout", "critical", 50, closed)
    ]


def test_the_drivers_banner_does_not_clear_a_gpu_that_was_dead_at_boot():
    events = [logged(5, "NVRM: GPU at 0000:99:00.0 has fallen off the bus."), logged(5.1, DRIVER_LOAD)]
    assert timeline(readings([0, 1], 60, 900), events) == [("gpu-lost", "critical", 5, None)]


def test_a_fatal_switch_error_needs_every_gpu_reset():
    events = [logged(50, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 23001, Fatal, error")]
    values = readings([0, 1], 0, 100, energy=9, recovery_action=0) + readings(0, 100, 5000, energy=1, recovery_action=0)
    assert timeline(values + readings(1, 100, 5000, energy=9, recovery_action=0), events)[0][3] is None
    assert timeline(values + readings(1, 100, 5000, energy=1, recovery_action=0), events)[0][3] == 100


def test_another_senders_readings_do_not_bring_a_lost_gpu_back():
    values = readings(0, 0, 60, nvml_error=15) + readings(0, 5, 60, cuda_available=0)
    assert timeline(values) == [("gpu-lost", "critical", 0, None)]


def test_a_gpu_without_links_beside_siblings_that_have_them():
    siblings = readings([0, 1, 2], 0, 300, nvlink_active=18)
    assert timeline(siblings + readings(3, 0, 300, nvlink_active=0)) == [("nvlink-fault", "warning", 0, None)]
    assert timeline(siblings + readings(3, 0, 300, nvlink_active=0, mig_enabled=1)) == []
    dropped = readings(3, 0, 50, nvlink_active=18) + readings(3, 50, 300, nvlink_active=0)
    assert timeline(siblings + dropped) == [("nvlink-fault", "critical", 50, None)]


def test_a_driver_may_load_a_little_after_boot():
    waiting = heartbeats(20, 60, DriverState.NOT_LOADED)
    assert timeline(waiting + heartbeats(60, 90), [boot(0)]) == []
    late = waiting + heartbeats(60, 300, DriverState.NOT_LOADED) + heartbeats(300, 400, DriverState.UNOBSERVABLE)
    assert timeline(late, [boot(0), logged(295, DRIVER_LOAD)]) == [("driver-not-loaded", "critical", 20, 295)]


def test_a_recording_misses_a_gpu_only_within_one_file():
    assert timeline(readings([0, 1], 0, 100) + readings(0, 900, 1500), origin=Origin.RECORDING) == []
    assert timeline(readings([0, 1], 0, 100) + readings(0, 100, 300), origin=Origin.RECORDING) == [
        ("gpu-lost", "critical", 100, None)
    ]


def test_a_stray_library_is_not_the_hosts_fault():
    events = [
        logged(50, "NVRM: API mismatch: the client has the version 1.2, but this kernel module has the version 3.4.")
    ]
    assert timeline(readings(0, 0, 100) + heartbeats(0, 100), events) == [
        ("driver-library-mismatch", "warning", 50, None)
    ]
    broken = readings(0, 0, 30) + heartbeats(0, 30) + heartbeats(50, 100, DriverState.MISMATCH)
    assert timeline(broken, events) == [("driver-library-mismatch", "critical", 50, None)]
    rebooted = timeline(broken + readings(0, 300, 400) + heartbeats(300, 400), [*events, boot(200)])
    assert rebooted == [("driver-library-mismatch", "critical", 50, 300)]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(1, 12))), st.integers(0, 70), st.integers(0, 70))
def test_period_arithmetic_agrees_with_counting(pieces, start, end):
    given_periods = [(first, first + size) for first, size in pieces]
    instants = {at for first, last in given_periods for at in range(first, last) if start <= at < end}
    assert periods.length(periods.within(periods.union(given_periods), start, end)) == len(instants)


def test_the_same_fault_on_two_gpus_has_one_general_wording():
    one, other = (run(events=[xid(10, gpu, 119)]).incidents[0] for gpu in (0, 1))
    assert (one.summary != other.summary, one.fix != other.fix) == (True, True)
    assert (one.general_summary, one.general_fix) == (other.general_summary, other.general_fix)
    assert (one.general_summary[:7], "--gpu-reset -i GPU`" in one.general_fix) == ("Xid 119", True)


def test_a_hosts_fault_has_the_host_as_its_subject_and_lists_its_gpus():
    values = readings([0, 1], 0, 60) + heartbeats(0, 60) + heartbeats(60, 120, DriverState.HUNG)
    (incident,) = run(values, cards=gpus(2)).incidents
    subjects = [(one["kind"], one["id"], one["gpu"]) for one in incident.finding()["subjects"]]
    assert subjects == [("host", "h", uuid(0)), ("host", "h", uuid(1))]


def test_an_incident_stored_without_the_newer_fields_still_has_a_subject_and_a_wording():
    (incident,) = run(events=[xid(10, 0, 119)]).incidents
    stored = msgspec.to_builtins(incident)
    for key in ("bare_summary", "fix_template", "close_reason"):
        del stored[key]
    del stored["impacts"][0]["component"]
    old = msgspec.convert(stored, Incident)
    assert (old.finding(), old.general_summary, old.general_fix) == (incident.finding(), old.summary, old.fix)
