import json

import pytest

from fleetview_core.util.times import HOUR, now
from tests.rig.fleets import send_host


def test_an_answer_about_a_period_says_how_much_of_it_was_observed(served):
    send_host(served, "a", 61, start=now() - HOUR, drivers=[(0, "570.86")])
    served.client.analyze()
    nothing = served.command("events", "--since", "3d", "--until", "2d").output
    assert nothing == "No data. No live host was observed in this period.\n"
    for command in (
        ["events"],
        ["events", "--group-by", "code"],
        ["incidents"],
        ["drift"],
        ["diff", "a"],
        ["host", "a"],
    ):
        assert "observed for 25% of this period" in served.command(*command, "--since", "4h").stdout, command
    for command in (["availability"], ["report", "xid"], ["report", "availability"]):
        assert "observed for 25%" in " ".join(served.command(*command, "--since", "4h").stdout.split()), command
    as_json = served.command("events", "--since", "4h", "--json")
    assert (json.loads(as_json.stdout), "25%" in as_json.stderr) == ([], True)
    assert served.client.availability(since="4h")["observed"] == pytest.approx(0.25, abs=0.005)
