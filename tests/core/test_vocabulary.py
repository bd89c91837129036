import csv
from datetime import UTC

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.catalog.causes import CAUSES
from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.catalog.xids import SXIDS, XIDS, Override, XidTable, details
from fleetview_core.parsers.smi.values import ALIASES
from fleetview_core.util import hostlists, pci, times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import printable

NOON = times.from_iso("2026-03-01T12:00:00Z")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2h", "2026-03-01T10:00:00Z"),
        ("1d12h", "2026-02-28T00:00:00Z"),
        ("3:12", "2026-03-01T03:12:00Z"),
        ("23:30:05", "2026-02-28T23:30:05Z"),
        ("2026-01-02", "2026-01-02T00:00:00Z"),
        ("2026-01-02T03:04:05+02:00", "2026-01-02T01:04:05Z"),
    ],
)
def test_moments(text, expected):
    assert times.parse_moment(text, NOON, UTC) == times.from_iso(expected)


@pytest.mark.parametrize(("text", "minutes"), [("11:55", -5), ("12:20", 20), ("1h", -60)])
def test_a_period_that_is_still_running_ends_today(text, minutes):
    assert times.parse_end(text, NOON - 10 * times.MINUTE, NOON, UTC) == NOON + minutes * times.MINUTE


@pytest.mark.parametrize("text", ["", "yesterday", "25:00", "7", "2026-13-01", "2h ago"])
def test_what_is_no_moment_is_refused(text):
    with pytest.raises(FleetviewError, match="is not a time"):
        times.parse_moment(text, NOON)


@given(st.integers(0, 2**52))
def test_instants_survive_iso(at):
    assert times.from_iso(times.to_iso(at)) == at


@pytest.mark.parametrize("spelling", ["PCI:0000:9b:00", "0000:9b:00.0", "00000000:9B:00.0", "9b:00.0"])
def test_pci_spellings(spelling):
    assert pci.normalise(spelling) == "0000:9b:00.0"


@given(st.sets(st.builds("{}{:03}".format, st.sampled_from(["gpu", "a1-n"]), st.integers(0, 120)), min_size=1))
def test_host_lists_fold_and_expand_back(names):
    assert set(hostlists.expand(hostlists.fold(names))) == names


@given(st.sets(st.tuples(*[st.sampled_from(["0", "1", "2", "02", "10"])] * 3), min_size=1), st.booleans())
def test_names_with_several_numbers_fold_and_expand_back(numbers, is_address):
    names = {("ip-10-{}-{}-{}.ec2.internal" if is_address else "r{}c{}n{}").format(*own) for own in numbers}
    assert set(hostlists.expand(hostlists.fold(names))) == names


def test_addresses_fold_only_at_their_end():
    names = [f"ip-10-{b}-{c}-{d}.ec2.internal" for b, c, d in [(1, 2, 3), (1, 2, 4), (1, 9, 3), (2, 2, 3)]]
    assert hostlists.fold(names) == "ip-10-1-2-[3-4].ec2.internal,ip-10-1-9-3.ec2.internal,ip-10-2-2-3.ec2.internal"


def test_odd_host_names_are_not_taken_for_operators():
    assert hostlists.fold(["gpu1", "gpu2", "a!b[", "@all"]) == "gpu[1-2],@all,a!b["


@pytest.mark.parametrize("hostlist", ["gpu[1-", "gpu[1-999999999]", "a[1-999]b[1-999]"])
def test_bad_or_huge_host_lists_are_refused(hostlist):
    with pytest.raises(FleetviewError, match="host list"):
        hostlists.expand(hostlist)


def test_terminal_codes_are_spelled_out():
    assert printable("a\x1b[2Jb\u202e\n é") == r"a\x1b[2Jb\u202e\n é"


def test_no_two_metrics_share_a_name():
    aliases = [alias for names in ALIASES.values() for alias in names]
    for names in (
        [m.key for m in METRICS],
        [m.column for m in METRICS],
        [(m.wire_name, m.selector) for m in METRICS],
        aliases,
    ):
        assert len(set(names)) == len(names)


def test_no_application_code_is_critical():
    for meaning in (*XIDS.values(), *SXIDS.values()):
        assert meaning.cause in CAUSES
        assert (meaning.owner, meaning.severity) != ("application", "critical")


def test_the_table_agrees_with_nvidias_catalogue_on_what_takes_a_gpu_out(corpus):
    with (corpus / "xid-catalog/xids.csv").open() as file:
        rows = [row for row in list(csv.reader(file))[1:] if row[3] != "Unused"]
    assert len(rows) > 100
    for row in rows:
        critical = XIDS[int(row[1])].severity == "critical"
        if row[8] in ("RESET_GPU", "RESTART_BM", "RESTART_VM", "RESTART_APP", "IGNORE"):
            assert critical == (row[8] not in ("RESTART_APP", "IGNORE")), row[1]


@pytest.mark.parametrize(
    ("code", "override", "expected"),
    [
        (31, Override(severity="critical"), ("gpu-fault", "critical", "hardware", "reset")),
        (119, Override(action="reboot"), ("gsp-timeout", "critical", "hardware", "reboot")),
        (109, Override(owner="application"), ("application-bug", "warning", "application", "watch")),
        (48, Override(severity="info"), ("gpu-memory-fault", "info", "hardware", "none")),
    ],
)
def test_an_override_is_completed_consistently(code, override, expected):
    meaning = XidTable({code: override}).explain(EventKind.XID, code)
    assert (meaning.cause, meaning.severity, meaning.owner, meaning.action) == expected


def test_a_process_name_cannot_pass_for_the_drivers_words():
    said = details("NVRM: Xid (PCI:0018:01:00): 145, pid=87, name=Fatal, RLW_RXPIPE Nonfatal XC0 i0 Link 13")
    assert (said.pid, said.process, said.fatal) == (87, "Fatal", False)
