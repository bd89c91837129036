from tests.rig.facts import verdict
from tests.rig.fleets import between, send_host, xid_at


def test_the_xid_report_counts_a_fault_once_and_does_not_extrapolate(served):
    send_host(served, "a", 11, events=[xid_at(5, 0, 119), verdict(301, 0, 1), verdict(301, 1, 1)])
    served.client.analyze()
    (rate,) = served.client.xids(**between(0, 11))
    assert (rate["code"], rate["occurrences"], rate["per_1000_gpu_days"]) == (119, 1, None)
