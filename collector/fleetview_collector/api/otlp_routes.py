"""OTLP/HTTP: `/v1/metrics` and `/v1/logs`."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from fleetview_collector.api.http import BEARER, JSON, Refusal, encoding_of, read_packed, sender_of
from fleetview_collector.api.routes import Route, Routes, post
from fleetview_collector.ingest import bodies
from fleetview_collector.ingest.otlp.requests import SMALL_BYTES, Request, looks_small
from fleetview_collector.ingest.queue import Busy, IngestQueue
from fleetview_collector.model.batch import Rejections
from fleetview_collector.model.refusals import Refusals
from fleetview_collector.store.store import Store
from fleetview_core.config.token_files import Role
from fleetview_core.model import wire

LARGE_BYTES_AT_ONCE = 32 * 2**20


class OtlpRoutes(Routes):
    def __init__(self, store: Store, queue: IngestQueue, refusals: Refusals) -> None:
        super().__init__(store)
        self._queue, self._refusals, self.headers = queue, refusals, {wire.STORE_HEADER: store.database.store_id}
        # Large requests take turns in a thread of their own, so that they hold up neither small ones nor queries.
        self._large_bytes, self._large_decoder = 0, ThreadPoolExecutor(1, "large requests")

    def table(self) -> list[Route]:
        return [post(path, self._post, Role.AGENT) for path in (wire.METRICS_PATH, wire.LOGS_PATH)]

    async def _post(self, request: web.Request) -> web.Response:
        if request.content_type not in (JSON, wire.PROTOBUF):
            raise Refusal(415, f"Content-Type must be {wire.PROTOBUF} or {JSON}.")
        encoding, length = encoding_of(request), request.content_length or 0
        # Refused unread, where its size already tells.
        if not looks_small(length, encoding):
            self._admit(length)
        is_json, host = request.content_type == JSON, request[BEARER].host
        answer = await self.take(
            Request(request.path, is_json, encoding, await read_packed(request), host), sender_of(request)
        )
        return web.Response(body=answer, content_type=request.content_type, headers=self.headers)

    async def take(self, request: Request, sender: str) -> bytes:
        """Returns the body of the answer, once the data is durable."""
        await self._commit(request)
        if not (request.rejections and request.rejections.counts):
            return b"{}" if request.is_json else b""
        for reason, hosts in request.rejections.hosts.items():
            self._refusals.note(reason, hosts or [sender], self._clock())
        return _partial_success(request, request.rejections)

    async def _commit(self, request: Request) -> None:
        is_small = looks_small(len(request.body), request.encoding)
        if is_small and request.path == wire.METRICS_PATH and not request.is_json:
            with contextlib.suppress(bodies.TooLarge):
                await self._queue.put_readings(request)
                return
        self._admit(0 if is_small else len(request.body))
        body, request.body = bodies.unpack(request.body, request.encoding), b""
        large, decode = len(body) if len(body) > SMALL_BYTES else 0, self._queue.decoder.decode
        self._admit(large)
        self._large_bytes += large
        try:
            if large:
                batches = await asyncio.wrap_future(self._large_decoder.submit(decode, request, body))
            else:
                batches = decode(request, body)
            del body
            if batches:
                await self._queue.put(batches, is_backlog=bool(large))
        finally:
            self._large_bytes -= large

    def _admit(self, large: int) -> None:
        """Backlogs come in large requests, and wait their turn. One host's present reading is small, and never does."""
        if large and self._large_bytes and self._large_bytes + large > LARGE_BYTES_AT_ONCE:
            raise Busy


def _partial_success(request: Request, rejections: Rejections) -> bytes:
    response: ExportLogsServiceResponse | ExportMetricsServiceResponse
    if request.path == wire.LOGS_PATH:
        response = ExportLogsServiceResponse()
        response.partial_success.rejected_log_records = rejections.total
    else:
        response = ExportMetricsServiceResponse()
        response.partial_success.rejected_data_points = rejections.total
    response.partial_success.error_message = rejections.message
    return (
        json_format.MessageToJson(response, indent=None).encode() if request.is_json else response.SerializeToString()
    )
