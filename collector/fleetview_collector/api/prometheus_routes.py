"""`/metrics`, for Prometheus."""

import gzip

from aiohttp import web
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.api import prometheus
from fleetview_collector.api.http import Refusal
from fleetview_collector.api.routes import Routes, flag
from fleetview_collector.queries.fleet_state import FleetState
from fleetview_core.util import times


class PrometheusRoutes(Routes):
    def table(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self._metrics)]

    async def _metrics(self, request: web.Request) -> web.Response:
        if self._pipeline.analyst.settled is None:
            raise Refusal(503, "The collector has not finished its first analysis, so it cannot say how the fleet is.")
        per_gpu = flag(request, "gpus") if "gpus" in request.query else self._bench.settings.collector.gpu_metrics
        compress = "gzip" in request.headers.get("Accept-Encoding", "")
        hosts = self._bench.live_hosts()

        def render(cursor: Cursor) -> bytes:
            text = prometheus.exposition(
                FleetState.of(cursor, self._bench, hosts, None, times.now()), self._pipeline, per_gpu
            )
            return gzip.compress(text, compresslevel=1) if compress else text

        headers = {"Content-Type": prometheus.CONTENT_TYPE} | ({"Content-Encoding": "gzip"} if compress else {})
        return web.Response(body=await self._read(render), headers=headers)
