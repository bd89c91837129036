"""The routes that work on the store as a whole: health, SQL, analysis and import."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web
from msgspec.structs import replace

from fleetview_collector.api import routes
from fleetview_collector.api.http import JSON, json_response
from fleetview_collector.api.routes import Route, Routes, get, post
from fleetview_collector.evaluation.loops import Evaluation
from fleetview_collector.ingest import quota
from fleetview_collector.ingest.queue import IngestQueue
from fleetview_collector.model import batch
from fleetview_collector.model.health import Health, Level
from fleetview_collector.queries.sql.runner import Queries
from fleetview_collector.store.store import Store
from fleetview_core.config.token_files import Role
from fleetview_core.model.facts import HostFacts


class _Query(msgspec.Struct):
    sql: str


class _Import(msgspec.Struct):
    facts: HostFacts
    fingerprint: str | None = None
    retime: bool = False


class StoreRoutes(Routes):
    def __init__(
        self, store: Store, queue: IngestQueue, evaluation: Evaluation, health: Health, errors: Callable[[], list[str]]
    ) -> None:
        super().__init__(store)
        self._queue, self._evaluation, self._health, self._errors = queue, evaluation, health, errors
        self._queries = Queries(store.database)

    def table(self) -> list[Route]:
        return [
            get("/healthz", self._healthz, None),
            post("/api/v1/query", self._query, Role.VIEWER),
            post("/api/v1/analyze", self._analyze, Role.OPERATOR),
            post("/api/v1/import", self._import, Role.OPERATOR),
        ]

    async def _healthz(self, request: web.Request) -> web.Response:
        """It needs no token, so it says that something is wrong and leaves the details to `status`."""
        if not (self._health.faults or self._health.cannot_alert):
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
        diagnosed = await self._evaluation.catch_up()
        counts = {"hosts_diagnosed": diagnosed, "open_incidents": len(self._store.snapshot.open_incidents)}
        harmless = self._health.messages(Level.INFO)
        return json_response(counts | {"errors": [line for line in self._errors() if line not in harmless]})

    async def _import(self, request: web.Request) -> web.Response:
        body = await routes.body(request, _Import)
        made = await asyncio.to_thread(batch.from_import, body.facts, body.fingerprint, body.retime, self._clock())
        quota.check([made], self._registry)
        # Loading a forgotten recording again brings it back.
        name = body.facts.host
        forgotten = [one for one in self._store.snapshot.audit_log.on_host(name, "forget") if one.until is None]
        new = await self._queue.put([made])
        if forgotten and not self._registry.hosts[name].live:
            await asyncio.to_thread(
                self._store.record_actions, [replace(one, until=self._clock()) for one in forgotten]
            )
            await self._evaluation.diagnose()
        return json_response(new)
