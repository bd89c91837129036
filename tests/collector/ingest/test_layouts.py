"""The cached decoder must give exactly what the general one does."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from fleetview_collector.ingest.otlp import batches, layouts, metrics
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_collector.model.batch import Rejections
from tests.rig.facts import START
from tests.rig.otlp import BODY, agent_request, assert_agree, outcome

NAMES = ["hw.power", "hw.temperature", "hw.gpu.utilization", "hw.energy", "fleetview.driver.state", "not.ours"]
NUMBERS = st.one_of(st.floats(), st.floats(0, 1), st.integers(-(2**63), 2**63 - 1), st.integers(0, 700))
TIMES = st.one_of(
    st.just(START * 1000), st.integers(START * 1000, (START + 30_000_000) * 1000), st.integers(0, 2**64 - 1)
)
SHAPES = st.lists(
    st.tuples(
        st.sampled_from(NAMES),
        st.sampled_from(["gauge", "sum", "histogram"]),
        st.lists(st.tuples(st.sampled_from(["a", "b", ""]), st.booleans(), st.sampled_from([0, 0, 0, 1])), max_size=4),
    ),
    max_size=4,
)


def assert_agree_in_a_batch(bodies, cache):
    """Returns which of them the batch took."""
    found = batches.decode(bodies, cache, START)
    for body, one in zip(bodies, found, strict=True):
        if one:
            general = outcome(lambda b=body: metrics.decode_message(ExportMetricsServiceRequest.FromString(b), START))
            assert outcome(lambda one=one: ([one], Rejections())) == general
    return [one is not None for one in found]


@given(SHAPES, st.data())
def test_the_decoders_agree_as_values_change_under_one_layout(shape, data):
    cache, bodies = LayoutCache(), []
    for _ in range(3):
        request = ExportMetricsServiceRequest()
        resource = request.resource_metrics.add()
        resource.resource.attributes.add(key="host.name").value.string_value = data.draw(st.sampled_from(["h1", "h2"]))
        scope = resource.scope_metrics.add()
        for name, kind, points in shape:
            holder = getattr(scope.metrics.add(name=name), kind)
            for gpu, is_double, flags in points:
                point = holder.data_points.add(time_unix_nano=data.draw(TIMES), flags=flags)
                point.attributes.add(key="hw.id").value.string_value = gpu
                if kind != "histogram" and is_double:
                    point.as_double = data.draw(NUMBERS)
                elif kind != "histogram":
                    point.as_int = data.draw(st.integers(-5, 2**62))
        bodies.append(request.SerializeToString())
        assert_agree(bodies[-1], cache)
    assert_agree_in_a_batch(bodies * 2, cache)


@settings(max_examples=600)
@given(st.lists(st.tuples(st.integers(0, len(BODY) - 1), st.integers(0, 255)), min_size=1, max_size=2))
@example([(0, 0x12)])
@pytest.mark.slow
def test_the_decoders_agree_on_damaged_requests(changes):
    cache, damaged = LayoutCache(), bytearray(BODY)
    for position, byte in changes:
        damaged[position] = byte
    for body in (BODY, bytes(damaged), bytes(damaged), BODY):
        assert_agree(body, cache)
        assert_agree_in_a_batch([BODY, bytes(damaged), BODY, bytes(damaged)], cache)


def test_a_batch_takes_the_usual_requests_and_leaves_the_rest():
    cache = LayoutCache()
    for host in ("gpu001", "gpu002", "other-name"):
        assert_agree(agent_request(host, temperature=1), cache)
    usual = [agent_request(h, at, temperature=at) for at in (10, 20) for h in ("gpu001", "other-name", "gpu002")]
    unusual = [
        agent_request("gpu003", temperature=1),
        agent_request("gpu001", temperature=-500),
        agent_request("gpu001", 10**6, temperature=1),
        *[usual[0] + usual[2], usual[0][:-1], b""] * 2,
    ]
    assert assert_agree_in_a_batch(unusual + usual, cache) == [False] * len(unusual) + [True] * len(usual)


def test_an_agents_later_requests_and_its_backlog_hit_the_cache():
    cache = LayoutCache()
    for host in ("gpu001", "gpu002"):
        assert_agree(agent_request(host), cache)
    assert_agree(
        b"".join(agent_request(host, at, temperature=at) for host in ("gpu001", "gpu002") for at in (10, 20)), cache
    )
    assert cache.hits == 4


@pytest.mark.parametrize("limit", ["MAX_PLANS", "MAX_SHAPE_BYTES"])
def test_the_cache_is_bounded(limit, monkeypatch):
    monkeypatch.setattr(layouts, limit, 2)
    cache = LayoutCache()
    for host in ("h1", "h2", "h3", "h1"):
        assert_agree(agent_request(host), cache)
    assert cache.hits == 0
