"""The routes of `drift` and `diff`."""

import msgspec
from aiohttp import web

from fleetview_analysis.drift import differences
from fleetview_collector.api import routes
from fleetview_collector.api.http import json_response
from fleetview_collector.api.routes import Route, Routes, get, post
from fleetview_collector.evaluation.comparison import ConfigComparison
from fleetview_collector.store.store import Store
from fleetview_core.config.baseline import MAX_FILE_BYTES
from fleetview_core.config.token_files import Role
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import FOREVER


class _Question(msgspec.Struct, forbid_unknown_fields=True):
    baseline: str | None = None


class DriftRoutes(Routes):
    def __init__(self, store: Store, comparison: ConfigComparison) -> None:
        super().__init__(store)
        self._comparison = comparison

    def table(self) -> list[Route]:
        return [
            post("/api/v1/drift", self._drift, Role.VIEWER),
            get("/api/v1/drift/coverage", self._coverage, Role.VIEWER),
            get("/api/v1/diff", self._diff, Role.VIEWER),
        ]

    async def _drift(self, request: web.Request) -> web.Response:
        baseline = (await routes.body(request, _Question)).baseline if request.body_exists else None
        if len(baseline or "") > MAX_FILE_BYTES:
            raise FleetviewError(f"The baseline is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
        selection, rows = self._selection(request), self._comparison.rows
        since = selection.since if "since" in request.query else None
        return await self._answer(
            lambda cursor, fleet: rows(
                cursor, fleet, self._clock(), hosts=selection.hosts, at=selection.at, since=since, baseline=baseline
            )
        )

    async def _coverage(self, request: web.Request) -> web.Response:
        hosts = self._named_hosts(request)
        return await self._answer(lambda cursor, fleet: self._comparison.coverage(cursor, fleet, self._clock(), hosts))

    async def _diff(self, request: web.Request) -> web.Response:
        query = request.query
        if "host" not in query or ("other" in query) == ("since" in query):
            raise FleetviewError("Give a host, and either another host or a time to compare it with.")
        hosts = [self._known_host(query[name]) for name in ("host", "other") if name in query]
        configs = await self._read(lambda cursor, fleet: fleet.configs(cursor, hosts))
        for config in configs:
            if not config.settings:
                raise FleetviewError(f"{config.host} has reported no configuration, so there is nothing to compare.")
        if "other" in query:
            return json_response(differences.between(configs[0], configs[1], self._past_moment(request) or FOREVER))
        return json_response(differences.over_time(configs[0], self._selection(request).since))
