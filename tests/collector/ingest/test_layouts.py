"""The cached decoder must give exactly what the general one does."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from fleetview_collector.ingest.otlp import layouts
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from tests.rig.facts import START
from tests.rig.otlp import BODY, DESCRIBED, agent_request, assert_agree, assert_agree_together, described_request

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


@given(SHAPES, st.data())
def test_the_decoders_agree_as_values_change_under_one_layout(shape, data):
    cache, bodies = LayoutCache(), []
    for _ in range(3):
        request = ExportMetricsServiceRequest()
        resource = request.resource_metrics.add()
        resource.resource.attributes.add(key="host.name").value.string_value = data.draw(
            st.sampled_from(["h1", "h22", ""])
        )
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
    assert_agree_together(bodies * 2, cache)


# Few, and of few lengths, so that requests often differ in nothing but which of their names are equal.
TEXTS = st.sampled_from(["a1", "b1", "12", "é", "12", "a1", "1c:00.0", "1D:00.0", 12, "", "x" * 254, "y" * 254])
KEYS = ["hw.id", "hw.model", "hw.serial_number", "fleetview.gpu.pci", "hw.sensor_location", "job"]


@given(st.lists(st.lists(st.sampled_from(KEYS), max_size=3), min_size=1, max_size=3), st.data())
def test_the_decoders_agree_as_names_change(keys_of_points, data):
    keys_of_points = [["hw.id", *keys] for keys in keys_of_points]
    texts, bodies = [[data.draw(TEXTS) for _ in keys] for keys in keys_of_points], []
    for _ in range(4):
        request = ExportMetricsServiceRequest()
        resource = request.resource_metrics.add()
        resource.resource.attributes.add(key="host.name").value.string_value = "h1"
        gauge = resource.scope_metrics.add().metrics.add(name="hw.temperature").gauge
        for number, keys in enumerate(keys_of_points):
            point = gauge.data_points.add(time_unix_nano=START * 1000, as_int=number)
            for key, text in zip(keys, texts[number], strict=True):
                point.attributes.add(key=key, value={"int_value" if text == 12 else "string_value": text})
        bodies.append(request.SerializeToString())
        changed = data.draw(st.sampled_from(texts))
        changed[data.draw(st.integers(0, len(changed) - 1))] = data.draw(TEXTS)
    assert_agree_together(bodies, LayoutCache())


@settings(max_examples=600)
@given(
    st.sampled_from([BODY, DESCRIBED]), st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=2)
)
@example(BODY, [(0, 0x12)])
@pytest.mark.slow
def test_the_decoders_agree_on_damaged_requests(body, changes):
    damaged = bytearray(body)
    for position, byte in changes:
        damaged[position % len(body)] = byte
    assert_agree_together([body, bytes(damaged), bytes(damaged), body], LayoutCache())


def test_hosts_that_differ_only_in_names_share_a_layout():
    cache = LayoutCache()
    assert_agree(DESCRIBED, cache)
    assert_agree(described_request("a-longer-name", ("h7", "A2", "j3"), ("é", "A2", "j3")), cache)
    assert cache.hits == 1
    unlike = [
        described_request("n2", ("g0", "L4", "j1"), ("g0", "L4", "j2")),
        described_request("n2", ("g0", "L4", "j1"), ("g1", "T4", "j2")),
        DESCRIBED.replace(b"g1", b"g2", 1),
        DESCRIBED.replace(b"g1", b"\xff1"),
        DESCRIBED.replace(b"j1", b"\xff1"),
    ]
    assert_agree_together(unlike, cache)
    assert cache.hits == 1


def test_an_unusual_request_does_not_affect_those_decoded_with_it():
    usual = [agent_request(h, at, temperature=at) for at in (10, 20) for h in ("gpu001", "other-name", "gpu002")]
    unusual = [
        agent_request("gpu001", temperature=-500),
        agent_request("gpu001", 10**6, temperature=1),
        *[usual[0] + usual[2], usual[0] + usual[1][:-1], b""],
    ]
    assert_agree_together((usual + unusual) * 5, cache := LayoutCache())
    assert cache.hits == 5 * (len(usual) + 4) - 1


def test_an_agents_later_requests_and_its_backlog_hit_the_cache():
    cache = LayoutCache()
    for host in ("gpu001", "gpu002"):
        assert_agree(agent_request(host), cache)
    assert_agree(
        b"".join(agent_request(host, at, temperature=at) for host in ("gpu001", "gpu002") for at in (10, 20)), cache
    )
    assert cache.hits == 5


@pytest.mark.parametrize("limit", ["MAX_LAYOUTS_PER_LENGTH", "MAX_CACHE_BYTES"])
def test_the_cache_is_bounded(limit, monkeypatch):
    monkeypatch.setattr(layouts, limit, 2)
    cache = LayoutCache()
    for key in (b"joa", b"job", b"joc", b"joa"):
        assert_agree(DESCRIBED.replace(b"job", key), cache)
    assert cache.hits == 0
