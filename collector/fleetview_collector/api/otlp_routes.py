"""OTLP/HTTP: `/v1/metrics` and `/v1/logs`."""

import asyncio
import json
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)

from fleetview_collector.api.http import BEARER, JSON, Refusal, read_body, sender_of
from fleetview_collector.api.routes import Route, Routes, post
from fleetview_collector.ingest import quota
from fleetview_collector.ingest.otlp import logs, metrics, protobuf
from fleetview_collector.ingest.otlp.batches import Batcher
from fleetview_collector.ingest.otlp.layouts import LayoutCache
from fleetview_collector.ingest.queue import Busy, IngestQueue
from fleetview_collector.model.batch import IngestBatch, Rejections
from fleetview_collector.model.refusals import Refusals
from fleetview_collector.store.store import Store
from fleetview_core.config.token_files import Role
from fleetview_core.model import wire

# Larger bodies are decoded off the event loop.
INLINE_BYTES, SMALL_PACKED_BYTES = 128 * 1024, 12 * 1024
LARGE_BYTES_AT_ONCE = 32 * 2**20
# Parsed, JSON takes some hundred bytes for each value, however short.
MAX_JSON_VALUES = 2_000_000

Decoded = tuple[list[IngestBatch], Rejections]
Request = TypeVar("Request", bound=Message)


class OtlpRoutes(Routes):
    def __init__(self, store: Store, queue: IngestQueue, refusals: Refusals) -> None:
        super().__init__(store)
        self._queue, self._refusals, self._headers = queue, refusals, {wire.STORE_HEADER: store.database.store_id}
        self._layouts, self._large_bytes = LayoutCache(), 0
        self._batcher = Batcher(self._layouts, self._clock)

    def table(self) -> list[Route]:
        return [post(wire.METRICS_PATH, self._metrics, Role.AGENT), post(wire.LOGS_PATH, self._logs, Role.AGENT)]

    async def _metrics(self, request: web.Request) -> web.Response:
        def decode(body: bytes) -> Decoded:
            if request.content_type == JSON:
                message = _from_json(body, ExportMetricsServiceRequest())
                return metrics.decode_message(message, self._clock(), self._layouts)
            return metrics.decode(body, self._layouts, self._clock())

        rejections = await self._take(request, decode, may_batch=request.content_type != JSON)
        response = ExportMetricsServiceResponse()
        if rejections.counts:
            response.partial_success.rejected_data_points = rejections.total
            response.partial_success.error_message = rejections.message
        return self._respond(request, response)

    async def _logs(self, request: web.Request) -> web.Response:
        def decode(body: bytes) -> Decoded:
            if request.content_type == JSON:
                return logs.decode_message(_from_json(body, ExportLogsServiceRequest()), self._clock())
            return logs.decode(body, self._clock())

        response = ExportLogsServiceResponse()
        if (rejections := await self._take(request, decode)).total:
            response.partial_success.rejected_log_records = rejections.total
            response.partial_success.error_message = rejections.message
        return self._respond(request, response)

    async def _take(
        self, request: web.Request, decode: Callable[[bytes], Decoded], may_batch: bool = False
    ) -> Rejections:
        if request.content_type not in (JSON, wire.PROTOBUF):
            raise Refusal(415, f"Content-Type must be {wire.PROTOBUF} or {JSON}.")
        # Refused unread, where its size already tells.
        packed = request.content_length or 0
        self._admit(
            packed if packed > (SMALL_PACKED_BYTES if "Content-Encoding" in request.headers else INLINE_BYTES) else 0
        )
        body = await read_body(request)
        large = len(body) if len(body) > INLINE_BYTES else 0
        self._admit(large)
        self._large_bytes += large
        try:
            if may_batch and not large and (usual := await self._batcher.decode(body)):
                batches, rejections = [usual], Rejections()
            else:
                batches, rejections = await asyncio.to_thread(decode, body) if large else decode(body)
            del body
            own = request[BEARER].host
            if other := next((one.facts.host for one in batches if own not in (None, one.facts.host)), None):
                raise Refusal(403, f"This token may report only {own}, and the request is of {other}.")
            for batch in batches if own else ():
                batch.own_token = True
            batches = quota.within(batches, self._registry, rejections)
            for reason, hosts in rejections.hosts.items():
                senders = hosts or {one.facts.host for one in batches} or {sender_of(request)}
                self._refusals.note(reason, senders, self._clock())
            if batches:
                await self._queue.put(batches)
        except DecodeError as error:
            raise Refusal(400, f"The body is not an OTLP request: {error}") from None
        except protobuf.TooMany as error:
            raise Refusal(413, f"The body has more than {error}. Send it in smaller requests.") from None
        finally:
            self._large_bytes -= large
        return rejections

    def _admit(self, large: int) -> None:
        """Backlogs come in large requests, and wait their turn. One host's present reading is small, and never does."""
        if large and self._large_bytes and self._large_bytes + large > LARGE_BYTES_AT_ONCE:
            raise Busy

    def _respond(self, request: web.Request, response: Message) -> web.Response:
        is_json = request.content_type == JSON
        body = json_format.MessageToJson(response, indent=None).encode() if is_json else response.SerializeToString()
        return web.Response(body=body, content_type=request.content_type, headers=self._headers)


def _from_json(body: bytes, message: Request) -> Request:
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
