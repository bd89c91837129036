import pytest

from fleetview_core.util.times import now
from tests.rig.facts import xid
from tests.tui.fleets import report


@pytest.fixture
def fleet(served):
    report(served, "gpu001", pool="train", temperature=70)
    report(served, "gpu002", pool="train", events=[xid(0, 1, 119, start=now())])
    report(served, "gpu003", pool="train", driver="550.54")
    report(served, "gpu004", pool="infer")
    served.client.analyze()
    return served
