import gzip

from prometheus_client.parser import text_string_to_metric_families

from fleetview_core.model.facts import Reading
from fleetview_core.util.times import now
from tests.rig.fleets import send_host
from tests.rig.receivers import Outage


def scrape(served, query=""):
    response = served.request("GET", f"/metrics{query}", role="viewer", Accept_Encoding="gzip")
    families = text_string_to_metric_families(gzip.decompress(response.body).decode())
    samples = [sample for family in families for sample in family.samples]
    assert len({(one.name, *sorted(one.labels.items())) for one in samples}) == len(samples)

    def values(metric, **labels):
        return [
            one.value for one in samples if one.name == f"fleetview_{metric}" and labels.items() <= one.labels.items()
        ]

    return values


def test_an_empty_fleet_has_no_last_reading_and_needs_a_token(served):
    values = scrape(served, "?gpus=1")
    assert (values("gpus"), values("last_reading_timestamp_seconds"), values("collector_errors")) == ([0] * 4, [], [0])
    assert [served.request("GET", "/metrics", role=role).status for role in (None, "agent")] == [401, 403]


def test_the_fleet_and_its_incidents_agree_with_status(served):
    Outage(served, "a", "b", "c", pool="train")
    served.client.silence("a", "1h")
    values, status = scrape(served), served.client.status()
    assert values("gpus", pool="train", state="unavailable") == [status["gpus"]["unavailable"]] == [6]
    assert values("hosts", state="critical") == [3]
    assert values("host_unusable_gpus", host="b") == [2]
    assert values("open_incidents", severity="critical") == [1]
    assert values("incidents", cause="cuda-unavailable", child="true", handling="silenced") == [1]
    assert values("gpu_state") == []


def test_unknown_is_not_zero_and_odd_names_survive(served):
    name = 'a"b\\c\nd'
    served.send(name, readings=[Reading("GPU-1", now(), {"utilization": 0, "power": 71_500, "energy": 2000})])
    send_host(served, "stale", 3, gpus=1)
    served.client.analyze()
    values = scrape(served, "?gpus=true")
    assert values("gpu_utilization_percent", host=name) == [0]
    assert (values("gpu_power_watts"), values("gpu_energy_joules_total")) == ([71.5], [2])
    assert values("gpu_temperature_celsius") == values("gpu_cuda_available") == []
    assert values("gpu_state", host="stale", state="unknown") == values("gpus_cuda_not_checked") == [1]
