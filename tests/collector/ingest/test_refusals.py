"""Limits count what is present, and whatever is refused shows in `status`."""

from fleetview_collector.ingest import quota
from fleetview_core.config.settings import PoolSettings
from fleetview_core.model import wire
from fleetview_core.model.facts import Gpu, Reading
from fleetview_core.util.times import MINUTE, now
from tests.rig.facts import pci
from tests.rig.fleets import card
from tests.rig.otlp import point, request
from tests.rig.served import Served


def test_a_reused_name_outlives_the_limit_on_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(quota, "MAX_GPUS_PER_HOST", 16)
    with Served(tmp_path, pool={"spot": PoolSettings(autoscaled=True)}) as served:
        for launch in range(6):
            at = now() - (5 - launch) * 20 * MINUTE
            cards = [Gpu(card(f"launch{launch}", gpu), "H100", pci(gpu), gpu, at=at) for gpu in range(8)]
            values = [Reading(one.id, at, {"temperature": 50}) for one in cards]
            served.send("spot-1", pool="spot", gpus=cards, readings=values)
            if launch == 3:
                served.restart()
        served.client.analyze()
        status = served.client.status()
        assert (status["headline"], status["collector_errors"]) == ("8 of 8 GPUs usable", [])


def test_each_kind_of_refusal_shows_in_status(served, monkeypatch):
    monkeypatch.setattr(quota, "MAX_GPUS_PER_HOST", 1)
    served.post_json(wire.METRICS_PATH, request(*(point("hw.power", 1, **{"hw.id": gpu}) for gpu in "ab"), host="big"))
    served.post_json(wire.METRICS_PATH, request(point("hw.power", -5, **{"hw.id": "a"}), host="odd"))
    assert served.request("POST", wire.LOGS_PATH, b"\xff\xff").status == 400
    assert served.request("POST", wire.LOGS_PATH, b"", role=None, Authorization="Bearer old").status == 401
    errors = served.client.status()["collector_errors"]
    assert len(errors) == 4
    for sender, reason in [
        ("big", "GPUs on one host"),
        ("odd", "out of range"),
        ("127.0.0.1", "OTLP"),
        ("127", "token"),
    ]:
        assert any(f"from {sender}" in line and reason in line for line in errors), errors
    assert "Refused data from big" in served.command("status").output
    assert served.request("GET", "/healthz", role=None).status == 200
