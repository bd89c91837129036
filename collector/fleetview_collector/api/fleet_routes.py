"""The routes that show the fleet at one instant: now, or `at` a past time."""

import threading

from aiohttp import web
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.api.http import BEARER, Refusal, json_response
from fleetview_collector.api.routes import Routes, choice, flag, number, one_of, past_moment
from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.queries import fleet, fleet_map, gpu_history, listings, series
from fleetview_collector.queries.fleet_state import FleetState
from fleetview_collector.queries.host_detail import HostPage
from fleetview_collector.queries.listings import Selection
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.state.registry import Host
from fleetview_core import schemas
from fleetview_core.catalog.causes import CAUSES
from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError, suggestion
from fleetview_core.util.times import HOUR, SECOND, Micros

MOST_POINTS, MOST_CELLS = 2000, 50_000
CHARTED = "utilization_percent,power_watts,temperature_celsius,sm_clock_mhz"
# One screen asks several things of the same past instant.
PAST_KEPT_FOR = 5 * SECOND
# However many people watch a large fleet, it is surveyed no more often than this, unless an incident or an action
# has changed it. In microseconds for each host.
PRESENT_KEPT_FOR, LARGE_FLEET = 500, 500

_BY_COLUMN = {metric.column: metric for metric in GPU_METRICS}


class FleetRoutes(Routes):
    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        super().__init__(database, pipeline)
        self._past: tuple[object, Micros, FleetState] | None = None
        self._past_lock, self._present_lock = threading.Lock(), threading.Lock()
        self._present: tuple[object, FleetState] | None = None

    def table(self) -> list[web.RouteDef]:
        return [
            web.get("/api/v1/status", self._status),
            web.get("/api/v1/map", self._map),
            web.get("/api/v1/hosts", self._hosts),
            web.get("/api/v1/hosts/{name:.+}", self._host),
            web.get("/api/v1/gpus/{name:.+}", self._gpu),
            web.get("/api/v1/series", self._series),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        hosts, cause, at = self._chosen_hosts(request), choice(request, "cause", CAUSES), past_moment(request)

        def read(cursor: Cursor) -> schemas.Status:
            standing = self._standing(cursor, hosts, at)
            return fleet.status(standing, self._bench.logbook, cause, self._pipeline.errors, str(request[BEARER].role))

        return json_response(await self._read(read))

    async def _map(self, request: web.Request) -> web.Response:
        hosts, at, metric = (
            self._chosen_hosts(request),
            past_moment(request),
            one_of(request, "metric", schemas.MapMetric, "state"),
        )
        cells = min(number(request, "cells") or 1000, MOST_CELLS)
        return json_response(
            await self._read(lambda cursor: fleet_map.of(self._standing(cursor, hosts, at), cells, metric))
        )

    async def _hosts(self, request: web.Request) -> web.Response:
        hosts, selection = self._chosen_hosts(request), self._selection(request)
        order, problems_only = one_of(request, "sort", schemas.HostOrder, "worst"), flag(request, "problems")

        def read(cursor: Cursor) -> schemas.Page[schemas.HostSummary]:
            standing = self._standing(cursor, hosts, selection.at)
            configs = self._bench.configurations.of(cursor, [now.host for now in standing.hosts])
            return fleet.HostList(standing, self._bench.logbook, configs).page(selection, order, problems_only)

        return json_response(await self._read(read))

    async def _host(self, request: web.Request) -> web.Response:
        host, asked, bench = self._known_host(request.match_info["name"]), self._selection(request), self._bench

        def read(cursor: Cursor) -> schemas.HostDetail:
            standing = FleetState.of(cursor, bench, [host], asked.at, times.now(), departed_too=True)
            detail = HostPage(cursor, bench, standing).detail()
            if asked.since:
                past = listings.incident_page(
                    cursor, bench, Selection([host.name], asked.since, at=asked.at), None, True
                )
                detail["incidents"] += [one for one in past["items"] if one["closed"]]
            return detail

        return json_response(await self._read(read))

    async def _gpu(self, request: web.Request) -> web.Response:
        try:
            places = gpu_history.find(self._registry, request.match_info["name"])
        except gpu_history.NoSuchCard as error:
            raise Refusal(404, str(error)) from None
        return json_response(
            await self._read(lambda cursor: gpu_history.history(cursor, self._bench, places, times.now()))
        )

    async def _series(self, request: web.Request) -> web.Response:
        host, gpu, asked = (
            self._known_host(request.query.get("host", "")),
            request.query.get("gpu"),
            self._selection(request),
        )
        if not gpu or gpu not in host.devices:
            raise Refusal(404, f"No GPU {(gpu or '')[:100]!r} has been read on {host.name}.")
        names = list(dict.fromkeys(request.query.get("metrics", CHARTED).split(",")))
        if unknown := [name for name in names if name not in _BY_COLUMN]:
            raise FleetviewError(f"{unknown[0][:80]!r} is not a known metric.{suggestion(unknown[0], _BY_COLUMN)}")
        until = times.now() if asked.until == times.FOREVER else asked.until
        period, points = (
            (min(until, asked.since or until - HOUR), until),
            min(number(request, "points") or 200, MOST_POINTS),
        )
        metrics = [_BY_COLUMN[name] for name in names]
        return json_response(
            await self._read(lambda cursor: series.of(cursor, self._bench, host.devices[gpu], metrics, *period, points))
        )

    def _standing(self, cursor: Cursor, hosts: list[Host], at: Micros | None) -> FleetState:
        now = times.now()
        if at is None:
            return self._present_standing(cursor, hosts)
        with self._past_lock:
            if not self._past or self._past[0] != (at, hosts) or now - self._past[1] > PAST_KEPT_FOR:
                self._past = (at, hosts), now, FleetState.of(cursor, self._bench, hosts, at, now)
            return self._past[2]

    def _present_standing(self, cursor: Cursor, hosts: list[Host]) -> FleetState:
        bench = self._bench
        if len(hosts) < LARGE_FLEET:
            return FleetState.of(cursor, bench, hosts, None, times.now())
        with self._present_lock:
            now, basis = times.now(), (bench.ledger.revision, bench.logbook.revision, hosts)
            kept_for, known = min(PRESENT_KEPT_FOR * len(hosts), PAST_KEPT_FOR), self._present
            if not known or known[0] != basis or not 0 <= now - known[1].at < kept_for:
                known = self._present = basis, FleetState.of(cursor, bench, hosts, None, now)
            return known[1]
