"""The routes that sum a period up: availability, Xid rates and reports."""

from aiohttp import web

from fleetview_collector.api.http import Refusal, json_response
from fleetview_collector.api.routes import Routes, number, one_of
from fleetview_collector.queries import totals
from fleetview_core import schemas
from fleetview_core.config.settings import ReportFormat, ReportKind
from fleetview_core.util import times

MOST_POINTS = 2000

_TYPES = {
    "text": "text/plain",
    "markdown": "text/markdown",
    "json": "application/json",
    "csv": "text/csv",
    "html": "text/html",
}


class ReportRoutes(Routes):
    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/availability", self._availability),
            web.get("/api/v1/xids", self._xids),
            web.post("/api/v1/report", self._report),
            web.get("/api/v1/reports", self._kept),
            web.get("/api/v1/reports/{id:.+}", self._one_kept),
        ]

    async def _availability(self, request: web.Request) -> web.Response:
        selection, points = self._selection(request), min(number(request, "points") or 0, MOST_POINTS)
        by = one_of(request, "by", schemas.AvailabilityGrouping, "pool")
        return json_response(
            await self._read(
                lambda cursor: totals.availability_of(cursor, self._bench, selection, by, points, times.now())
            )
        )

    async def _xids(self, request: web.Request) -> web.Response:
        selection, by = self._selection(request), one_of(request, "by", schemas.XidGrouping, "code")
        return json_response(
            await self._read(lambda cursor: totals.xid_rates_of(cursor, self._bench, selection, by, times.now()))
        )

    async def _report(self, request: web.Request) -> web.Response:
        selection, width = self._selection(request), min(max(number(request, "width") or 80, 40), 400)
        kind, form = one_of(request, "kind", ReportKind, "all"), one_of(request, "format", ReportFormat, "json")
        text = await self._read(
            lambda cursor: self._pipeline.reports.on_request(cursor, kind, form, selection, width, times.now())
        )
        return web.Response(text=text, content_type=_TYPES[form])

    async def _kept(self, request: web.Request) -> web.Response:
        return json_response(await self._read(lambda _: self._pipeline.reports.shelf.listing()))

    async def _one_kept(self, request: web.Request) -> web.Response:
        found = await self._read(lambda _: self._pipeline.reports.shelf.read(request.match_info["id"]))
        if found is None:
            raise Refusal(
                404, f"No report is kept as {request.match_info['id'][:100]!r}. See `fleetview report --list`."
            )
        return web.Response(text=found[1], content_type=_TYPES[found[0]])
