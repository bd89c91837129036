"""The routes of `fleetview archive`."""

from typing import TYPE_CHECKING

from aiohttp import web

from fleetview_collector.api.http import Refusal, json_response
from fleetview_collector.api.routes import Routes, flag
from fleetview_collector.app.housekeeping import Housekeeper
from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.archive import export
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.state import archive_progress
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError

if TYPE_CHECKING:
    from fleetview_collector.archive.uploader import Uploader


class ArchiveRoutes(Routes):
    def __init__(
        self, database: Database, pipeline: Pipeline, housekeeper: Housekeeper, uploader: "Uploader | None"
    ) -> None:
        super().__init__(database, pipeline)
        self._housekeeper, self._configured = housekeeper, uploader

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/archive", self._status),
            web.post("/api/v1/archive/sync", self._sync),
            web.post("/api/v1/archive/stop", self._stop),
        ]

    @property
    def _uploader(self) -> "Uploader":
        if self._configured is None:
            raise FleetviewError("This collector has no archive. Start it with --archive URL and --site NAME.")
        return self._configured

    async def _status(self, request: web.Request) -> web.Response:
        return json_response(self._uploader.status(len(await self._read(export.waiting))))

    async def _sync(self, request: web.Request) -> web.Response:
        uploader, asked = self._uploader, times.now()
        afresh, restored = flag(request, "afresh"), flag(request, "restored")
        if afresh and restored:
            raise FleetviewError("Give --afresh or --restored, not both.")
        try:
            await self._pipeline.analyze()
            await self._housekeeper.round(seal_everything=True)
            await uploader.update(asked, "afresh" if afresh else "restored" if restored else None)
        except FleetviewError as error:
            raise Refusal(503, str(error)) from None
        return await self._status(request)

    async def _stop(self, request: web.Request) -> web.Response:
        if self._configured:
            raise FleetviewError("Start the collector without --archive and the setting archive.url first.")
        await self._read(lambda cursor: archive_progress.load(cursor, ""))
        self._pipeline.complaints.pop("archive", None)
        return json_response({})
