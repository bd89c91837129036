"""OTLP requests, as they arrive, to the batches that may be stored."""

import json
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from fleetview_collector.ingest import bodies, quota
from fleetview_collector.ingest.otlp import logs, metrics, protobuf
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_collector.model.batch import IngestBatch, Rejections
from fleetview_collector.store.store import Store
from fleetview_core.model import wire
from fleetview_core.util.errors import FleetviewError

# One host's present reading is small, and a backlog is not. Compressed, a small body rarely has more than the second.
SMALL_BYTES, SMALL_PACKED_BYTES = 128 * 1024, 12 * 1024
# Parsed, JSON takes some hundred bytes for each value, however short.
MAX_JSON_VALUES = 2_000_000

Parsed = TypeVar("Parsed", bound=Message)


class OtherHost(Exception):
    """A host's own token has reported another host."""


@dataclass(slots=True)
class Request:
    path: str
    is_json: bool
    encoding: str
    body: bytes
    # The only host that its token may report.
    own_host: str | None
    # Once it is decoded: what will not be stored, with the hosts of the rest where it does not say whose it was.
    rejections: Rejections | None = None


def looks_small(length: int, encoding: str) -> bool:
    return length <= (SMALL_BYTES if encoding == bodies.IDENTITY else SMALL_PACKED_BYTES)


class Decoder:
    """Any thread may use it."""

    def __init__(self, store: Store) -> None:
        self._store, self._layouts = store, LayoutCache()

    def decode(self, request: Request, body: bytes) -> list[IngestBatch]:
        """`body` is the request's, decompressed."""
        now = self._store.clock()
        if request.path == wire.LOGS_PATH and request.is_json:
            decoded = logs.decode_message(_from_json(body, ExportLogsServiceRequest()), now)
        elif request.path == wire.LOGS_PATH:
            decoded = logs.decode(body, now)
        elif request.is_json:
            decoded = metrics.decode_message(_from_json(body, ExportMetricsServiceRequest()), now, self._layouts)
        else:
            decoded = metrics.decode(body, self._layouts, now)
        return self._allowed(request, *decoded)

    def decode_readings(self, requests: list[Request]) -> list[list[IngestBatch] | Exception]:
        """Metrics in protobuf. Each has its own outcome, which is `TooLarge` for one that is not small after all."""
        try:
            return self._decode_together(requests)
        except Exception as error:
            if len(requests) == 1:
                return [error]
        # A fault of our own on one request must not keep the others out.
        return [self.decode_readings([request])[0] for request in requests]

    def _decode_together(self, requests: list[Request]) -> list[list[IngestBatch] | Exception]:
        decoding = metrics.Decoding(self._layouts, self._store.clock())
        added: list[metrics.Decoded | Exception] = []
        for request in requests:
            try:
                added.append(decoding.add(bodies.unpack(request.body, request.encoding, SMALL_BYTES)))
            except (bodies.TooLarge, FleetviewError, DecodeError, protobuf.TooMany) as error:
                added.append(error)
        decoding.finish()
        outcomes: list[list[IngestBatch] | Exception] = []
        for request, one in zip(requests, added, strict=True):
            try:
                outcomes.append(
                    one if isinstance(one, Exception) else self._allowed(request, one.batches, one.rejections)
                )
            except OtherHost as error:
                outcomes.append(error)
        return outcomes

    def _allowed(self, request: Request, batches: list[IngestBatch], rejections: Rejections) -> list[IngestBatch]:
        for batch in batches if request.own_host else ():
            if batch.facts.host != request.own_host:
                raise OtherHost(
                    f"This token may report only {request.own_host}, and the request is of {batch.facts.host}."
                )
            batch.own_token = True
        batches, request.rejections = quota.within(batches, self._store.snapshot.registry, rejections), rejections
        for hosts in rejections.hosts.values():
            hosts.update(() if hosts else [batch.facts.host for batch in batches])
        return batches


def _from_json(body: bytes, message: Parsed) -> Parsed:
    """OTLP writes trace ids in hex where protobuf expects base64; hex passes for that, and they are not used."""
    if sum(map(body.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise protobuf.TooMany(f"{MAX_JSON_VALUES:,} JSON values")
    try:
        document = json.loads(body or b"{}")
        if not isinstance(document, dict):
            raise ValueError("it must be a JSON object")
        return json_format.ParseDict(document, message, ignore_unknown_fields=True)
    except (json_format.Error, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        # The library puts the whole path in front of its reason.
        too_deep = isinstance(error, RecursionError) or "Message too deep" in str(error)
        raise DecodeError("it is nested more than 100 deep" if too_deep else str(error)[:300]) from None
