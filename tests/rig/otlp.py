"""Requests for the OTLP decoders, and the check that the cached one agrees with the general one."""

import numpy as np
from google.protobuf.json_format import ParseDict
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from fleetview_agent.export.telemetry import Encoder
from fleetview_collector.ingest.otlp import metrics
from fleetview_core.model.facts import HostFacts
from fleetview_core.parsers.dcgm.previous import PreviousScrapes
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
    return rejections.counts, rejections.hosts, [(one.facts, one.rows and _plain(one.rows)) for one in batches]


def _plain(rows):
    return rows.gpus, rows.gpu_index.tolist(), rows.times.tolist(), np.nan_to_num(rows.values, nan=-7.5).tolist()


def _general(body):
    return outcome(lambda: metrics.decode_message(ExportMetricsServiceRequest.FromString(body), START))


def assert_agree(body, cache):
    assert outcome(lambda: metrics.decode(body, cache, START)) == _general(body)


def assert_agree_together(bodies, cache):
    """Decoded at once, each has the outcome that the general decoder gives it alone."""
    decoding, added = metrics.Decoding(cache, START), []
    for body in bodies:
        # What dcgm-exporter's points mean depends on earlier ones, and the general decoder is given none.
        cache.exporters = PreviousScrapes()
        try:
            added.append(decoding.add(body))
        except DecodeError:
            added.append(None)
    decoding.finish()
    found = [outcome(lambda one=one: (one.batches, one.rejections)) if one else "invalid" for one in added]
    assert found == [_general(body) for body in bodies]


def agent_request(host="gpu001", at=0, **values):
    found = readings([0, 1], at, at + 10, power=612_345, utilization=97, **values) + heartbeats(at, at + 10)
    return Encoder(HostFacts(host), 1).metrics(found)


def described_request(host, *gpus):
    """As a sender with no inventory makes it. Each GPU is its id, model and job."""
    said = [{"hw.id": gpu, "hw.model": model, "fleetview.gpu.pci": "1C:00.0", "job": job} for gpu, model, job in gpus]
    points = [point(name, 50, **more) for name in ("hw.power", "hw.temperature") for more in said]
    return ParseDict(request(*points, host=host), ExportMetricsServiceRequest(), True).SerializeToString()


BODY = agent_request()
DESCRIBED = described_request("n1", ("g0", "L4", "j1"), ("g1", "L4", "j2"))
