from fleetview_core.model.facts import NO_GPU, Snapshot, Topic
from fleetview_core.util import times
from fleetview_core.util.times import HOUR, MINUTE, now
from tests.rig.facts import gpus, readings
from tests.rig.fleets import send_host

TICKET = """\
{time} filed kernel: NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.54.03  Tue Jun  6 22:20:39 UTC 2023
{time} filed kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
"""


def test_events_name_the_hosts_whose_kernel_log_is_unread(served):
    at = now()
    for host, state in (("a", "ok"), ("b", "failed: permission denied")):
        sources = Snapshot(Topic.SOURCES, NO_GPU, at, {"kernel-log": state})
        served.send(host, gpus=gpus(1), readings=readings(0, 0, 10, start=at), snapshots=[sources])
    served.client.analyze()
    assert "kernel log on b, so events may be missing" in served.command("events", "--since", "1h").stderr
    assert served.command("events", "--hosts", "a").stderr == ""


def test_a_recording_counts_in_fleet_wide_results_only_without_live_hosts(served):
    line = TICKET.format(time=times.to_iso(now() - HOUR))
    assert served.command("import", "-", input=line).exit_code == 0
    assert [one["code"] for one in served.client.xids(since="1d")] == [79]
    assert "Xid 79" in served.command("events", "--since", "1d").output
    for host in "abc":
        send_host(served, host, 6, start=now() - 5 * MINUTE, drivers=[(0, "570.86")])
    served.client.analyze()
    assert (
        served.client.xids(since="1d") == served.client.report("xid")["xid"]["by_code"] == served.client.events() == []
    )
    assert served.command("drift", "--check").exit_code == 0
    assert served.client.drift_coverage()["judged"] == ["a", "b", "c"]
    assert "left out unless --hosts" in served.command("events").output
    assert [one["code"] for one in served.client.xids(hosts="filed", since="1d")] == [79]
    assert "filed" in served.client.drift_coverage(hosts="filed")["judged"]
