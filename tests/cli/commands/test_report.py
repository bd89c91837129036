import pytest

from fleetview_core.util.times import MINUTE, now
from tests.rig.facts import verdict
from tests.rig.fleets import between, send_host, xid_at


def test_the_xid_report_counts_a_fault_once_and_does_not_extrapolate(served):
    send_host(served, "a", 11, events=[xid_at(5, 0, 119), verdict(301, 0, 1), verdict(301, 1, 1)])
    served.client.analyze()
    (rate,) = served.client.xids(**between(0, 11))
    assert (rate["code"], rate["occurrences"], rate["per_1000_gpu_days"]) == (119, 1, None)


def test_the_xid_report_of_an_unobserved_period_leads_with_no_data(served):
    send_host(served, "a", 11, start=now() - 10 * MINUTE)
    served.client.analyze()
    _, *body = served.command("report", "xid", "--since", "3d", "--until", "2d").output.strip().split("\n\n")
    assert body == ["No data. No live host was observed in this period."]


@pytest.mark.parametrize(("minutes", "rate"), [(11, "-"), (13 * 60, "0")])
def test_a_driver_with_no_xid_has_a_rate_only_after_one_gpu_day(served, minutes, rate):
    start = now() - minutes * MINUTE
    send_host(served, "a", minutes, start=start, drivers=[(0, "570.86")], events=[xid_at(5, 0, 119, start=start)])
    send_host(served, "b", minutes, start=start, drivers=[(0, "580.95")])
    served.client.analyze()
    headings, _, row = (
        served.command("report", "xid", "--format", "md").output.partition("By driver")[2].split("\n")[2:5]
    )
    cells = dict(zip(*([cell.strip() for cell in line.split("|")] for line in (headings, row)), strict=True))
    assert cells["580.95"].replace("\\", "") == rate
