"""The routes that work on the store as a whole: health, SQL, analysis and import."""

import asyncio

import msgspec
from aiohttp import web
from msgspec.structs import replace

from fleetview_collector.api import routes
from fleetview_collector.api.http import JSON, json_response
from fleetview_collector.api.routes import Routes
from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.ingest import quota
from fleetview_collector.model import batch
from fleetview_collector.queries.sql.runner import Queries
from fleetview_collector.store.db.database import Database
from fleetview_core.model.facts import HostFacts
from fleetview_core.util import times


class _Query(msgspec.Struct):
    sql: str


class _Import(msgspec.Struct):
    facts: HostFacts
    fingerprint: str | None = None
    retime: bool = False


class StoreRoutes(Routes):
    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        super().__init__(database, pipeline)
        self._queries = Queries(database)

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/healthz", self._health),
            web.post("/api/v1/query", self._query),
            web.post("/api/v1/analyze", self._analyze),
            web.post("/api/v1/import", self._import),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        """It needs no token, so it says that something is wrong and leaves the details to `status`."""
        if not (self._pipeline.faults or self._pipeline.cannot_alert):
            return json_response({"status": "ok"})
        response = json_response(
            {
                "status": "failing",
                "message": "The collector cannot store, analyse or alert. `fleetview status` says why.",
            }
        )
        response.set_status(503)
        return response

    async def _query(self, request: web.Request) -> web.Response:
        return web.Response(body=await self._queries.run((await routes.body(request, _Query)).sql), content_type=JSON)

    async def _analyze(self, request: web.Request) -> web.Response:
        diagnosed = await self._pipeline.analyze()
        counts = {"hosts_diagnosed": diagnosed, "open_incidents": len(self._bench.ledger.all_open())}
        return json_response(counts | {"errors": self._pipeline.errors})

    async def _import(self, request: web.Request) -> web.Response:
        body = await routes.body(request, _Import)
        made = await asyncio.to_thread(batch.from_import, body.facts, body.fingerprint, body.retime, times.now())
        quota.check([made], self._registry)
        # Loading a forgotten recording again brings it back.
        audit_log, name = self._bench.logbook, body.facts.host
        forgotten = [replace(one, until=times.now()) for one in audit_log.on_host(name, "forget") if one.until is None]
        commit = await self._pipeline.store([made])
        if forgotten and not self._registry.hosts[name].live:
            await self._read(lambda cursor: audit_log.record(cursor, forgotten))
            await self._pipeline.reconsider([name])
        return json_response(commit.new)
