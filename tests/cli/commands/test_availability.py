from fleetview_core.util.times import DAY, MINUTE, now
from fleetview_tui.render import history
from fleetview_tui.widgets.pager import laid_out
from tests.rig.fleets import send_host


def test_a_bad_driver_on_four_hosts_is_four_outages(served):
    for host in "abcd":
        send_host(served, host, 21, gpus=8, start=now() - 20 * MINUTE, fails=[(10, 15)])
    served.client.analyze()
    assert "4 outages, which hit 32 GPUs" in " ".join(served.command("availability").output.split())


def test_the_chart_falls_when_every_gpu_is_unknown(served):
    send_host(served, "a", 24 * 60 - 60, step=10, start=now() - DAY)
    served.client.analyze()
    present = served.client.status()["gpus"]
    assert present["unknown"] == present["total"]
    chart = history.usable_chart(served.client.availability(since="1d", points=40), 6, present)
    labels = ["".join(segment.text for segment in line).partition("┤")[0].strip() for line in laid_out(chart, 60).lines]
    assert "0" in labels
