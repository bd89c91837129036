from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.parsers import documents
from fleetview_core.parsers.recording import Hints
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import from_iso, parse_zone, to_iso
from tests.rig.samples import BUG_REPORT, MESSAGE_FORMS, XID, XID_LINES

SAVED = from_iso("2026-03-01T12:00:00Z")
BOOT = from_iso("2026-02-09T00:00:00Z")


def read(text, **hints):
    return documents.read(text, Hints(SAVED, **{"zone": UTC, **hints}))


def events(text, **hints):
    (facts,) = read(text, **hints).hosts.values()
    return facts.events


@pytest.mark.parametrize(
    "line",
    XID_LINES,
)
def test_every_prefix_gives_the_same_event(line):
    (facts,) = read(line, boot_time=BOOT).hosts.values()
    (event,) = facts.events
    assert (event.code, event.pci, event.message, to_iso(event.at)[:19]) == (
        79,
        "0000:3b:00.0",
        XID,
        "2026-02-09T07:04:05",
    )
    assert facts.host == ("n1" if "n1" in line else "imported")


@pytest.mark.parametrize(
    ("lines", "expected"),
    MESSAGE_FORMS,
)
def test_message_forms(lines, expected):
    assert [(e.kind, e.code, e.pci, e.count) for e in events(f"[5.000000] {lines}")] == expected


@pytest.mark.parametrize(
    "lines",
    [
        "the client has the version 418.152.00, but\nNVRM: this kernel module has the version 440.95.01.  Please\n"
        "NVRM: make sure that this kernel module and all NVIDIA driver\nNVRM: components have the same version.",
        "the client 'smi' (pid 4)\nNVRM: has the version 418.152.00, but this kernel module has\n"
        "NVRM: the version 440.95.01.  Please make sure that this\nNVRM: kernel module and all",
    ],
)
def test_an_api_mismatch_is_one_event_with_both_versions(lines):
    (event,) = events(f"[5.000000] NVRM: API mismatch: {lines}")
    assert event.kind == "api-mismatch"
    assert "418.152.00" in event.message and event.message.endswith("440.95.01")


def test_the_uuid_line_names_the_gpu():
    text = "[1.000000] NVRM: GPU at PCI:0000:3b:00: GPU-1234abcd-ef\n"
    text += f"[1.000001] NVRM: GPU Board Serial Number: 165\n[2.000000] {XID}"
    (facts,) = read(text).hosts.values()
    assert (facts.events[0].gpu, facts.gpus[0].serial) == ("GPU-1234abcd-ef", "165")


@pytest.mark.parametrize(
    ("year", "expected"), [(None, ["2025-12-31", "2026-01-01"]), (2020, ["2020-12-31", "2021-01-01"])]
)
def test_a_log_without_years_crosses_new_year(year, expected):
    found = events(f"Dez 31 23:59:59 n1 kernel: {XID}\nJan  1 00:00:01 n1 kernel: {XID}", year=year)
    assert [to_iso(event.at)[:10] for event in found] == expected


def test_a_log_without_years_is_never_in_the_future():
    assert to_iso(events(f"Okt 06 10:00:00 n1 kernel: {XID}")[0].at)[:10] == "2025-10-06"


def test_the_zone_option_applies_only_to_times_without_one():
    found = events(f"[Mon Feb  9 07:00:00 2026] {XID}\n2026-02-09T07:00:00Z {XID}x", zone=parse_zone("Asia/Tokyo"))
    assert [to_iso(event.at)[:16] for event in found] == ["2026-02-08T22:00", "2026-02-09T07:00"]


def test_uptimes_end_when_the_file_was_saved_and_ids_do_not_depend_on_that():
    text = f"[100.000000] {XID}\n[160.000000] eth0: up"
    assert to_iso(events(text)[0].at)[:19] == "2026-03-01T11:59:00"
    assert events(text)[0].id == events(text, boot_time=BOOT)[0].id


@pytest.mark.parametrize(
    "walls", [["Feb 1 01:00:00 n kernel: ", "Feb 2 01:00:00 n kernel: ", "Feb 3 01:00:00 n kernel: "], [""] * 3]
)
def test_each_boot_in_a_log_is_its_own(walls):
    booted = "[0.000000] Linux version 6.8.0 (builder@example)"
    lines = map(str.__add__, walls, (booted, f"[9000.000000] {XID}", booted))
    assert [event.kind for event in events("\n".join(lines))] == ["boot", "xid", "boot"]


def test_a_central_syslog_gives_each_host_its_own():
    found = read(f"Feb  9 07:04:05 n1 kernel: {XID}\nFeb  9 07:04:05 n2 kernel: {XID}").hosts
    assert {host: len(facts.events) for host, facts in found.items()} == {"n1": 1, "n2": 1}


def test_what_a_program_wrote_to_the_kernel_log_is_not_the_drivers():
    assert not read(f"12,1,5000000,-;{XID}").hosts


def test_a_bug_reports_overlapping_logs_count_once():
    (facts,) = read(BUG_REPORT, zone=None).hosts.values()
    assert facts.host == "node7"
    assert [(to_iso(event.at)[:19], event.code, event.count) for event in facts.events] == [
        ("2026-02-07T07:00:00", 31, 1),
        ("2026-02-09T07:00:00", 31, 2),
        ("2026-02-09T07:01:00", 79, 1),
    ]
    assert [(reading.gpu, reading.values) for reading in facts.readings] == [("0000:3b:00.0", {"nvml_error": 15})]


@given(
    st.lists(
        st.tuples(st.integers(0, 200_000_000), st.sampled_from([13, 31]), st.integers(0, 30)), min_size=1, max_size=80
    )
)
def test_grouping_keeps_every_line_and_a_longer_copy_keeps_the_ids(lines):
    text = [f"[{at / 1e6:.6f}] NVRM: Xid (PCI:0000:3b:00): {code}, Ch {channel}" for at, code, channel in sorted(lines)]
    whole, start = events("\n".join(text)), events("\n".join(text[: len(text) // 2 + 1]))
    assert sum(event.count for event in whole if event.code == 13) == sum(code == 13 for _, code, _ in lines)
    assert {event.id for event in start} <= {event.id for event in whole}


@given(st.data())
def test_a_damaged_file_is_read_or_refused_but_never_crashes(data):
    start = data.draw(st.integers(0, len(BUG_REPORT)))
    text = (
        BUG_REPORT[:start]
        + data.draw(st.text("0123456789:[] ,.\nNVRM月", max_size=12))
        + BUG_REPORT[start + data.draw(st.integers(0, 40)) :]
    )
    try:
        assert read(text).formats
    except FleetviewError as error:
        assert str(error)
