from hypothesis import given
from hypothesis import strategies as st

from fleetview_agent.sources.events import EventMerger, Line
from fleetview_agent.sources.kernel_log.kmsg import KernelLog
from fleetview_core.parsers.kernel.messages import MessageParser
from fleetview_core.util.times import SECOND, now
from tests.rig.facts import START, pci


def line(number, seconds, code=13):
    (message,) = MessageParser().feed(f"NVRM: Xid (PCI:{pci(0)}): {code}, Ch {number}")
    return Line(str(number), START + round(seconds * SECOND), message)


def test_the_first_of_a_kind_leaves_at_once_even_in_a_storm():
    merger = EventMerger()
    for number in range(1000):
        merger.add_kernel_line(line(number, 0), 0)
    merger.add_kernel_line(line(1000, 0, code=79), 0)
    assert [(event.code, event.count) for event in merger.take(0)] == [(13, 1), (79, 1)]
    assert [(event.code, event.count) for event in merger.take(merger.due)] == [(13, 999)]


@given(st.lists(st.tuples(st.floats(0, 15), st.sampled_from([13, 31])), max_size=60))
def test_merging_keeps_the_count(steps):
    merger, clock, events = EventMerger(), 0, []
    for number, (pause, code) in enumerate(steps):
        clock += pause
        merger.add_kernel_line(line(number, clock, code), clock)
        events += merger.take(clock)
    events += merger.take(clock, everything=True)
    assert sum(event.count for event in events if event.code == 13) == sum(code == 13 for _, code in steps)
    assert len({event.id for event in events}) == len(events)


@given(st.floats(-3, 3))
def test_an_xid_from_both_sources_is_one_event_with_the_kernels_words(kernel_delay):
    merger, stored = EventMerger(), {}
    for at, source in sorted([(10, "nvml"), (10 + kernel_delay, "kernel"), (10.5, "tick"), (20, "tick")]):
        if source == "nvml":
            merger.add_nvml_xid(79, "GPU-1", pci(0), START + at * SECOND, at)
        elif source == "kernel":
            merger.add_kernel_line(line(1, at, 79), at)
        stored |= {event.id: event for event in merger.take(at)}
    assert [(event.source, event.count) for event in stored.values()] == [("kernel", 1)]


def follow(machine, boot_id="a"):
    log = KernelLog(machine.kernel_log, machine.folder / "cursor", boot_id, now() - 3600 * SECOND)
    log.open()
    return log


def test_the_cursor_holds_for_one_boot(machine):
    machine.log(machine.xid_line(0, 13), ago=600)
    first = follow(machine)
    (old,) = first.read()
    assert abs(old.at - (now() - 600 * SECOND)) < 30 * SECOND
    first.save_cursor()
    machine.log(machine.xid_line(0, 31))
    assert [found.message.code for found in follow(machine).read()] == [31]
    assert [found.message.code for found in follow(machine, "b").read()] == [13, 31]


def test_records_of_several_lines_and_forgeries(machine):
    machine.log(machine.xid_line(0, 79), priority=12)
    machine.log(r"NVRM: The NVIDIA GPU 0000:18:00.0\x0aNVRM: (PCI ID: 10de:2901) installed\x0aNVRM: fallen off the bus")
    assert [(found.message.kind, found.message.pci) for found in follow(machine).read()] == [
        ("fallen-off-bus", "0000:18:00.0")
    ]


def test_what_is_not_the_kernel_log_is_reported(machine):
    machine.kernel_log.write_text("Feb  9 07:04:05 n1 kernel: up\n")
    log = follow(machine)
    assert (log.read(), "not in the format" in log.health.detail) == ([], True)
    machine.kernel_log.unlink()
    machine.kernel_log.symlink_to("/dev/null")
    log = follow(machine)
    assert (log.read(), "may mask it" in log.health.detail, log.fileno()) == ([], True, None)
