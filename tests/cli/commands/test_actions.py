"""ack, silence, resolve and forget."""

import json

import pytest

import fleetview
from fleetview_core.util.times import MINUTE, SECOND, from_iso, now, to_iso
from tests.rig.facts import gpus, readings, uuid, xid
from tests.rig.fleets import at, send_host


def live(served, host, which=(0, 1), ago=20, events=(), **values):
    start = now() - ago * SECOND
    served.send(host, gpus=gpus(2), readings=readings(which, 0, ago + 1, start=start, **values), events=list(events))
    served.client.analyze()


def test_an_acknowledgement_is_signed_kept_and_lapses_when_it_gets_worse(served):
    live(served, "a", events=[xid(-9, 0, 94, start=now())])
    (incident,) = served.incidents()
    assert served.command("ack", incident["id"][:6], "-m", "mine", "--by", "night-shift").exit_code == 0
    served.restart(replay=True)
    said = served.incidents()[0]["acknowledged"]
    assert (said["by"], said["comment"], now() - from_iso(said["ts"]) < MINUTE) == ("night-shift", "mine", True)
    assert "acked" in served.command("status").output
    assert "night-shift" in served.command("incidents", incident["id"][:6]).output.partition("Timeline")[2]
    served.send("a", events=[xid(0, 0, 48, start=now())])
    assert [(one["id"], one["acknowledged"]) for one in served.incidents()] == [(incident["id"], None)]
    assert served.client.query("SELECT kind, author FROM actions") == [{"kind": "ack", "author": "night-shift"}]


def test_resolve_closes_what_was_logged_and_a_new_line_is_a_new_incident(served):
    live(served, "a", events=[xid(-9, 0, 119, start=now())])
    assert served.command("resolve", "a").output == "Resolved gsp-timeout on a.\n"
    again = served.command("resolve", "a")
    assert (again.exit_code, again.output) == (0, "No incident is open on a.\n")
    served.restart(replay=True)
    (closed,) = served.incidents(all=True)
    assert (closed["closed"], served.client.status()["gpus"]["available"]) == (closed["resolved"]["ts"], 2)
    assert [step["kind"] for step in served.client.incident(closed["id"])["timeline"]] == [
        "opened",
        "resolve",
        "closed",
    ]
    served.send("a", events=[xid(0, 0, 119, start=now())])
    assert [one["id"] != closed["id"] for one in served.incidents(cause="gsp-timeout")] == [True]


def test_resolve_cannot_make_a_broken_gpu_green(served):
    live(served, "a", remap_failed=1)
    done = served.command("resolve", "a")
    assert (done.exit_code, "Still open: gpu-memory-fault" in done.output) == (1, True)
    assert served.client.status()["gpus"]["available"] == 0


def test_a_silence_mutes_and_only_maintenance_changes_availability(served):
    for host in ("g1", "g2", "g3"):
        live(served, host, events=[xid(-9, 0, 119, start=now())] * (host != "g3"))
    assert "Its id is" in served.command("silence", "g[1-2]", "--for", "1h", "-m", "known").output
    assert "Silenced: gsp-timeout on g[1-2]" in served.command("status").output
    assert served.client.availability()["maintenance_seconds"] == 0
    served.command("silence", "--expire", "g1")
    assert [one["hosts"] for one in json.loads(served.command("silence", "list", "--json").output)] == [["g2"]]
    assert {one["hosts"][0]: bool(one["silenced"]) for one in served.incidents()} == {"g1": False, "g2": True}
    (planned,) = served.client.silence("g1", "1h", maintenance=True)["actions"]
    assert served.client.status()["gpus"] == {
        "total": 6,
        "available": 3,
        "unavailable": 1,
        "unknown": 0,
        "maintenance": 2,
    }
    ended = served.client.expire(planned["id"])["actions"][0]["until"]
    seconds = (from_iso(ended) - from_iso(planned["ts"])) / SECOND
    assert served.client.availability()["maintenance_seconds"] == pytest.approx(2 * seconds, abs=0.01)


def test_hosts_that_fail_in_maintenance_are_no_correlated_outage(served):
    for host in "abcd":
        live(served, host)
    served.client.silence(["a", "b", "c"], "1h", maintenance=True)
    for host in "abc":
        served.send(host, events=[xid(0, 0, 79, start=now())])
    assert {one["cause"] for one in served.incidents()} == {"gpu-lost"}


def test_a_forgotten_host_leaves_until_it_reports_again(served):
    start = now() - 30 * MINUTE
    send_host(served, "stays", 31, start=start)
    send_host(served, "retired", 10, start=start)
    assert "Still reporting: stays" in served.command("forget", "stays").output
    assert served.command("forget", "retired").exit_code == 0
    served.restart(replay=True)
    assert (served.incidents(), served.client.status()["headline"]) == ([], "2 of 2 GPUs usable")
    assert served.client.status(at=to_iso(at(5, start)))["headline"] == "4 of 4 GPUs usable"
    send_host(served, "retired", 1, start=now())
    assert (served.incidents(), served.client.status()["headline"]) == ([], "4 of 4 GPUs usable")


def test_a_removed_gpu_can_be_forgotten_and_a_present_one_cannot(served):
    served.send("a", gpus=gpus(2), readings=readings(1, 0, 20, start=now() - 100 * SECOND))
    live(served, "a", which=[0], ago=100)
    assert "still lists" in served.command("forget", "a", "--gpu", "0").output
    assert served.client.forget("a", gpu=uuid(1))["incidents"][0]["state"] == "closed"
    assert (served.incidents(), served.client.status()["headline"]) == ([], "1 of 1 GPU usable")


def test_a_recording_can_be_forgotten_and_loaded_again(served):
    log = "Mar  1 02:00:00 node7 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"
    served.command("import", "-", input=log)
    served.client.analyze()
    served.client.forget("node7")
    assert (served.incidents(), served.client.hosts()) == ([], [])
    served.command("import", "-", input=log)
    assert len(served.client.hosts()) == 1


@pytest.mark.parametrize(
    ("arguments", "code", "advice"),
    [
        (["ack", "gpu01"], 1, "Did you mean gpu001?"),
        (["ack", "gpu001"], 1, "No incident is open on gpu001"),
        (["ack", "gpu001", "--cause", "gpu-lost"], 1, "No gpu-lost incident is open on gpu001"),
        (["silence", "gpu001", "--for", "soon"], 2, "Write it like 30s"),
        (["silence", "gpu001", "--for", "1000d"], 1, "fleetview forget"),
        (["silence", "--expire", "gpu001"], 1, "silence --list"),
        (["silence"], 2, "Name the hosts"),
        (["status", "--at", "yesterday"], 2, "03:12"),
    ],
)
def test_a_mistake_says_what_to_do(served, arguments, code, advice):
    live(served, "gpu001")
    done = served.command(*arguments)
    assert (done.exit_code, advice in " ".join(done.output.split())) == (code, True)


def test_a_viewer_cannot_act(served):
    live(served, "a")
    with pytest.raises(fleetview.FleetviewError, match="needs the operator token"):
        fleetview.connect(served.url, served.token("viewer")).silence("a", "1h")


def test_the_shell_completes_hosts(served, site):
    live(served, "gpu001")
    assert "_FLEETVIEW_COMPLETE" in site.run("completion", "bash").stdout
    words = {"_FLEETVIEW_COMPLETE": "bash_complete", "COMP_WORDS": "fleetview host gp", "COMP_CWORD": "2"}
    assert site.run(environment=words).stdout == "plain,gpu001\n"


def test_a_refused_resolve_leaves_the_incident_as_it_was(served):
    start = now() - 5 * MINUTE
    values = readings(0, 0, 100, start=start, remap_failed=0) + readings(0, 100, 310, start=start, remap_failed=1)
    served.send(gpus=gpus(1), readings=values, events=[xid(100, 0, 64, start=start)])
    (before,) = served.incidents()
    steps = served.client.incident(before["id"])["timeline"]
    assert served.command("resolve", before["id"]).exit_code == 1
    assert served.incidents() == [before] and before["codes"] == [64]
    assert served.client.incident(before["id"])["timeline"] == steps
    assert served.client.query("FROM actions") == []
