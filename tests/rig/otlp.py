"""Requests for the OTLP decoders, and the check that the cached one agrees with the general one."""

import numpy as np
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from fleetview_agent.export.telemetry import Encoder
from fleetview_collector.ingest.otlp import metrics
from fleetview_core.model.facts import HostFacts
from fleetview_core.util.times import SECOND
from tests.rig.facts import START, heartbeats, readings


def attributes(pairs):
    return [{"key": key, "value": {"stringValue": value}} for key, value in pairs.items()]


def point(name, value, seconds=0, **more):
    data = {
        "timeUnixNano": str(round(START + seconds * SECOND) * 1000),
        "asDouble": value,
        "attributes": attributes({"hw.id": "g", **more}),
    }
    return {"name": name, "gauge": {"dataPoints": [data]}, "fieldFromTheFuture": 1}


def request(*metrics, host="n1"):
    resource = {"attributes": attributes({"host.name": host} if host else {})}
    return {"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": list(metrics)}]}]}


def outcome(decode):
    try:
        batches, rejections = decode()
    except DecodeError:
        return "invalid"
    return rejections.counts, [
        (
            d.facts,
            d.rows.gpus,
            d.rows.gpu_index.tolist(),
            d.rows.times.tolist(),
            np.nan_to_num(d.rows.values, nan=-7.5).tolist(),
        )
        for d in batches
    ]


def assert_agree(body, cache):
    general = outcome(lambda: metrics.decode_message(ExportMetricsServiceRequest.FromString(body), START))
    assert outcome(lambda: metrics.decode(body, cache, START)) == general


def agent_request(host="gpu001", at=0, **values):
    found = readings([0, 1], at, at + 10, power=612_345, utilization=97, **values) + heartbeats(at, at + 10)
    return Encoder(HostFacts(host), 1).metrics(found)


BODY = agent_request()
