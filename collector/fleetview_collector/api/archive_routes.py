"""The routes of `fleetview archive`."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from aiohttp import web

from fleetview_collector.api.http import Refusal, json_response
from fleetview_collector.api.routes import Route, Routes, flag, get, post
from fleetview_collector.archive import export
from fleetview_collector.evaluation.loops import Evaluation
from fleetview_collector.model.health import ARCHIVE, Health
from fleetview_collector.store.state import archive_progress
from fleetview_collector.store.store import Store
from fleetview_core.config.token_files import Role
from fleetview_core.util.errors import FleetviewError

if TYPE_CHECKING:
    from fleetview_collector.archive.uploader import Uploader


class ArchiveRoutes(Routes):
    def __init__(
        self,
        store: Store,
        health: Health,
        evaluation: Evaluation,
        seal: Callable[[], Awaitable[None]],
        uploader: "Uploader | None",
    ) -> None:
        super().__init__(store)
        self._health, self._evaluation, self._seal_everything, self._configured = health, evaluation, seal, uploader

    def table(self) -> list[Route]:
        return [
            get("/api/v1/archive", self._status, Role.VIEWER),
            post("/api/v1/archive/sync", self._sync, Role.OPERATOR),
            post("/api/v1/archive/stop", self._stop, Role.OPERATOR),
        ]

    @property
    def _uploader(self) -> "Uploader":
        if self._configured is None:
            raise FleetviewError("This collector has no archive. Start it with --archive URL and --site NAME.")
        return self._configured

    async def _status(self, request: web.Request) -> web.Response:
        return json_response(self._uploader.status(len(await self._read(lambda cursor, _: export.waiting(cursor)))))

    async def _sync(self, request: web.Request) -> web.Response:
        uploader, asked = self._uploader, self._clock()
        afresh, restored = flag(request, "afresh"), flag(request, "restored")
        if afresh and restored:
            raise FleetviewError("Give --afresh or --restored, not both.")
        try:
            await self._evaluation.catch_up()
            await self._seal_everything()
            await uploader.update(asked, "afresh" if afresh else "restored" if restored else None)
        except FleetviewError as error:
            raise Refusal(503, str(error)) from None
        return await self._status(request)

    async def _stop(self, request: web.Request) -> web.Response:
        if self._configured:
            raise FleetviewError("Start the collector without --archive and the setting archive.url first.")
        await asyncio.wrap_future(self._store.database.submit(archive_progress.load, ""))
        self._health.report(ARCHIVE, None)
        return json_response({})
