"""The routes of incidents and events, and of what operators do about them."""

import asyncio

from aiohttp import web
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.api import actions, routes
from fleetview_collector.api.http import Refusal, json_response
from fleetview_collector.api.routes import Routes, choice, flag, number, past_moment
from fleetview_collector.queries import listings
from fleetview_collector.queries.problems import worst_first
from fleetview_collector.store.state import incidents
from fleetview_core import schemas
from fleetview_core.catalog.causes import CAUSES
from fleetview_core.util import times


class IncidentRoutes(Routes):
    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/incidents", self._incidents),
            web.get("/api/v1/incidents/{id}", self._incident),
            web.get("/api/v1/events", self._events),
            web.get("/api/v1/silences", self._silences),
            web.post("/api/v1/actions/{action:ack|resolve|silence|expire|forget}", self._act),
        ]

    async def _incidents(self, request: web.Request) -> web.Response:
        asked = self._selection(request), choice(request, "cause", CAUSES), flag(request, "all")
        return json_response(await self._read(lambda cursor: listings.incident_page(cursor, self._bench, *asked)))

    async def _incident(self, request: web.Request) -> web.Response:
        start, at = request.match_info["id"], past_moment(request)
        found = await self._read(lambda cursor: listings.incident_detail(cursor, self._bench, start, at))
        if found is None:
            why = (
                "It had not opened by then."
                if at
                else "Late data may have disproved it; see `fleetview incidents --all`."
            )
            raise Refusal(404, f"There is no incident {start[:40]!r}. {why}")
        return json_response(found)

    async def _events(self, request: web.Request) -> web.Response:
        asked = self._selection(request), number(request, "code")
        return json_response(await self._read(lambda cursor: listings.event_page(cursor, self._bench, *asked)))

    async def _silences(self, request: web.Request) -> web.Response:
        return json_response(
            [one.view() for one in self._bench.logbook.silences(None if flag(request, "all") else times.now())]
        )

    async def _act(self, request: web.Request) -> web.Response:
        # A caller that hangs up must not leave an action recorded and not applied.
        return json_response(
            await asyncio.shield(
                self._carry_out(request.match_info["action"], await routes.body(request, actions.Request))
            )
        )

    async def _carry_out(self, action: str, asked: actions.Request) -> schemas.ActionResult:
        done, concerned = await self._read(
            lambda cursor: getattr(actions.ActionService(cursor, self._bench, asked, times.now()), action)()
        )
        if action != "ack":
            await self._pipeline.reconsider([host for one in done for host in one.hosts])

        def afterwards(cursor: Cursor) -> list[schemas.Incident]:
            found = incidents.select(
                cursor, "WHERE id IN (SELECT unnest(?::VARCHAR[]))", [[one.id for one in concerned]]
            )
            return listings.incident_views(cursor, self._bench, sorted(found, key=worst_first), times.now())

        return schemas.ActionResult(actions=[one.view() for one in done], incidents=await self._read(afterwards))
