"""The routes of `drift` and `diff`."""

import msgspec
from aiohttp import web

from fleetview_analysis.drift import differences
from fleetview_collector.api import routes
from fleetview_collector.api.http import json_response
from fleetview_collector.api.routes import Routes
from fleetview_core.config.baseline import MAX_FILE_BYTES
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import FOREVER


class _Question(msgspec.Struct, forbid_unknown_fields=True):
    baseline: str | None = None


class DriftRoutes(Routes):
    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/api/v1/drift", self._drift),
            web.get("/api/v1/drift/coverage", self._coverage),
            web.get("/api/v1/diff", self._diff),
        ]

    async def _drift(self, request: web.Request) -> web.Response:
        baseline = (await routes.body(request, _Question)).baseline if request.body_exists else None
        if len(baseline or "") > MAX_FILE_BYTES:
            raise FleetviewError(f"The baseline is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        selection, rows = self._selection(request), self._pipeline.drift.rows
        since = selection.since if "since" in request.query else None
        return json_response(
            await self._read(
                lambda cursor: rows(cursor, hosts=selection.hosts, at=selection.at, since=since, baseline=baseline)
            )
        )

    async def _coverage(self, request: web.Request) -> web.Response:
        hosts = self._named_hosts(request)
        return json_response(await self._read(lambda cursor: self._pipeline.drift.coverage(cursor, hosts)))

    async def _diff(self, request: web.Request) -> web.Response:
        query = request.query
        if "host" not in query or ("other" in query) == ("since" in query):
            raise FleetviewError("Give a host, and either another host or a time to compare it with.")
        hosts = [self._known_host(query[name]) for name in ("host", "other") if name in query]
        configs = await self._read(lambda cursor: self._bench.configurations.of(cursor, hosts))
        for config in configs:
            if not config.timelines:
                raise FleetviewError(f"{config.host} has reported no configuration, so there is nothing to compare.")
        if "other" in query:
            return json_response(differences.between(configs[0], configs[1], routes.past_moment(request) or FOREVER))
        return json_response(differences.over_time(configs[0], self._selection(request).since))
