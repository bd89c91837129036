import csv

import pytest

from fleetview_core.catalog.causes import CAUSES
from fleetview_core.catalog.components import KINDS
from fleetview_core.catalog.events import EventKind
from fleetview_core.catalog.metrics import METRICS, Use, keys_for
from fleetview_core.catalog.xids import SXIDS, XIDS, Override, XidTable, details
from fleetview_core.parsers.smi.values import ALIASES


def test_no_two_metrics_share_a_name():
    aliases = [alias for names in ALIASES.values() for alias in names]
    for names in (
        [m.key for m in METRICS],
        [m.column for m in METRICS],
        [(m.wire_name, m.selector) for m in METRICS],
        aliases,
    ):
        assert len(set(names)) == len(names)


def test_each_kind_can_be_stored():
    for names in ([kind.view for kind in KINDS.values()], [kind.hw_type for kind in KINDS.values()]):
        assert len(set(names)) == len(names)
    for kind in KINDS.values():
        keys = [metric.key for metric in kind.metrics]
        assert all(name.isidentifier() for name in (kind.name, *keys))
        assert len(set(keys)) == len(keys)
        assert set(keys).isdisjoint({"host", "id", "serves", "ts", "arrived", "step", "imported", "since", "until"})
        assert len(keys_for(Use.SHOWS_RESET, kind.metrics)) <= 1
        assert set(keys_for(Use.HIGH_WATER, kind.metrics)) <= set(keys_for(Use.SIGNAL, kind.metrics))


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
