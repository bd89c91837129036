"""A fault follows its card. Times are seconds from ten minutes ago."""

import pytest

from fleetview_agent.export.telemetry import Encoder
from fleetview_core.model import wire
from fleetview_core.model.facts import Gpu, HostFacts
from fleetview_core.util.times import MINUTE, SECOND, now
from tests.rig.facts import logged, pci, readings, uuid, xid


@pytest.fixture
def start():
    return now() - 10 * MINUTE


def facts(start, slots, first, last, **more):
    """`slots` has the card in each slot."""
    cards = [Gpu(uuid(gpu), "H100", pci(slot), slot, at=start + first * SECOND) for slot, gpu in enumerate(slots)]
    return {"gpus": cards, "readings": readings(slots, first, last, start=start), **more}


def send_with_own_token(served, sent):
    served.command("token", "host", sent.host, "--data", served.data)
    encoder = Encoder(sent, 1)
    for path, body in ((wire.LOGS_PATH, encoder.logs(sent)), (wire.METRICS_PATH, encoder.metrics(sent.readings))):
        assert served.request("POST", path, body, role=f"hosts/{sent.host}").status == 200


def faults(served):
    return [(one["hosts"], one["gpus"], one["codes"]) for one in served.incidents() if one["codes"]]


@pytest.mark.parametrize("code", [119, 64])
@pytest.mark.slow
def test_a_renamed_host_keeps_its_fault_and_is_counted_once(served, start, code):
    served.send("old", **facts(start, [0, 1], 0, 300, events=[xid(100, 1, code, start=start)]))
    served.client.analyze()
    served.send("new", **facts(start, [0, 1], 360, 610))
    for _ in range(2):
        assert faults(served) == [(["new"], [uuid(1)], [code])]
        served.restart(replay=True)
    status = served.client.status()
    assert (status["headline"], status["hosts"]["total"], status["hosts_to_drain"]) == ("1 of 2 GPUs usable", 1, 1)
    assert [one["host"] for one in served.client.hosts()] == ["new"]
    assert "logged on old" in served.command("incidents").output
    served.client.resolve("new")
    assert faults(served) == []


def test_a_moved_card_takes_its_fault_along_unless_a_boot_has_reset_it(served, start):
    events = [xid(100, gpu, 119, start=start) for gpu in (0, 1)]
    served.send("a", **facts(start, [0, 1], 0, 200, events=events))
    served.client.analyze()
    served.send("a", **facts(start, [8, 9], 300, 610))
    served.send("hot-plugged", **facts(start, [5, 0], 400, 610))
    served.send("booted", **facts(start, [1], 400, 610, events=[logged(380, "Linux version 6.8.0 (b@x)", start)]))
    assert faults(served) == [(["hot-plugged"], [uuid(0)], [119])]


def test_virtual_machines_that_share_a_uuid_keep_their_own_faults(served, start):
    served.send("a", **facts(start, [0], 0, 600, events=[xid(100, 0, 119, start=start)]))
    served.client.analyze()
    served.send("b", **facts(start, [0], 600, 610))
    assert faults(served) == [(["a"], [uuid(0)], [119])]


def test_an_xid_without_a_uuid_stays_with_the_card_that_was_in_the_slot(served, start):
    served.send("a", **facts(start, [0, 1], 0, 200, events=[xid(195, 1, 79, start=start)]))
    served.send("a", **facts(start, [0, 7], 400, 610, events=[xid(500, 1, 31, start=start)]))
    served.client.analyze()
    assert [(one["code"], one["gpu"]) for one in served.client.events()] == [(79, uuid(1)), (31, uuid(7))]
    assert "79" in served.command("gpu", uuid(1)).output
    assert "Xid 79" not in served.command("gpu", uuid(7)).output


def test_a_hosts_own_token_cannot_retire_another_host(served, start):
    served.send("silent", **facts(start, [0, 1], 0, 200))
    send_with_own_token(served, HostFacts("other", **facts(start, [0, 1], 300, 610)))
    for _ in range(2):
        assert [(one["cause"], one["hosts"]) for one in served.incidents()] == [("host-silent", ["silent"])]
        assert served.client.status()["hosts"]["total"] == 2
        served.restart(replay=True)


def test_a_card_that_is_put_back_gets_its_own_xid(served, start):
    for turn, gpu in enumerate((0, 5, 0)):
        served.send("a", **facts(start, [gpu], turn * 200, turn * 200 + 190 + 20 * (turn == 2)))
    served.send("a", events=[xid(300, 0, 31, start=start), xid(590, 0, 119, start=start)])
    assert (["a"], [uuid(0)], [119]) in faults(served)
    assert [one["gpu"] for one in served.client.events()] == [uuid(5), uuid(0)]


def test_cards_that_swap_slots_keep_their_xids(served, start):
    served.send("a", **facts(start, [0, 1], 0, 200, events=[xid(100, 0, 119, start=start)]))
    served.send("a", **facts(start, [1, 0], 400, 610, events=[xid(500, 0, 31, start=start)]))
    assert {one["codes"][0]: one["gpus"] for one in served.incidents(all=True) if one["codes"]} == {
        119: [uuid(0)],
        31: [uuid(1)],
    }
    assert [(one["code"], one["gpu"]) for one in served.client.events()] == [(119, uuid(0)), (31, uuid(1))]


def test_a_hosts_own_token_cannot_backdate_a_fault_onto_anothers_card(served, start):
    served.send("healthy", **facts(start, [0], 300, 610))
    send_with_own_token(served, HostFacts("other", **facts(start, [0], 0, 200, events=[xid(100, 0, 119, start=start)])))
    assert [hosts for hosts, *_ in faults(served)] == [["other"]]
