"""Runs alerting: plans each destination's messages once a second, and keeps its courier and the heartbeat going."""

import asyncio
import logging
import time
from collections.abc import Sequence

from aiohttp import web

from fleetview_collector.alerting import destinations, open_alerts, self_alerts
from fleetview_collector.alerting.delivery import DeliveryWorker
from fleetview_collector.alerting.dispatcher import Dispatcher
from fleetview_collector.alerting.heartbeat import Heartbeat
from fleetview_collector.api.http import Refusal, json_response
from fleetview_collector.app.pipeline import ALERTING, Pipeline
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.state import outbox
from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError, first_line, suggestion

log = logging.getLogger(__name__)

ROUND_SECONDS = (0.05, 1.0)
# After a slow round, planning rests this many times as long, up to so many seconds.
REST, LONGEST_REST = 4, 5.0
# The heartbeat stops when no destination has been reached, or no round finished, for this many seconds.
CUT_OFF_AFTER = 300.0


class Notifier:
    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        self._database, self._pipeline, self._timing = database, pipeline, pipeline.bench.settings.alerts
        found, beat = destinations.from_settings(pipeline.bench.settings), destinations.heartbeat(self._timing)
        self._heartbeat = beat and Heartbeat(beat, self._timing.heartbeat_interval, pipeline, self._obstacle)
        self._wants_reports, self._planned = any(one.reports for one in found), time.monotonic()
        self._self_alert = self_alerts.SelfAlert()
        self._dispatchers: list[Dispatcher] = []
        self._workers: list[DeliveryWorker] = []
        kept_reports = pipeline.reports.shelf
        with database.cursor() as cursor:
            outbox.forget_all_but(cursor, [one.name for one in found])
        for destination in found:
            box = outbox.Outbox(database.cursor(), destination.name)
            self._dispatchers.append(dispatcher := Dispatcher(destination, box, self._timing, kept_reports.listing()))
            self._workers.append(DeliveryWorker(destination, box, kept_reports, dispatcher.still_firing))

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/api/v1/notify/test", self._test)]

    async def run_forever(self) -> None:
        async with asyncio.TaskGroup() as group:
            if self._heartbeat:
                group.create_task(self._heartbeat.run_forever())
            if self._workers:
                group.create_task(self._plan_forever())
            for worker in self._workers:
                group.create_task(worker.run_forever())

    async def _plan_forever(self) -> None:
        shortest, longest = ROUND_SECONDS
        while True:
            started = time.monotonic()
            # After a start, the stored incidents are not trusted until they have been diagnosed again, if they can be.
            if self._pipeline.analyst.settled is not None or self._pipeline.faults:
                await self._round()
            self._planned = time.monotonic()
            pause = min(longest, max(shortest, self._timing.group_wait / 4))
            await asyncio.sleep(max(pause, min(LONGEST_REST, REST * (self._planned - started))))

    async def _round(self) -> None:
        planning = asyncio.ensure_future(asyncio.to_thread(self._plan))
        try:
            await asyncio.shield(planning)
        except asyncio.CancelledError:
            # The store closes next, so the thread must be done with it.
            await asyncio.gather(planning, return_exceptions=True)
            raise
        except Exception as error:
            complaint = f"Alerting fails: {first_line(error)}"
            if self._pipeline.complaints.get(ALERTING) != complaint:
                log.exception("%s", complaint)
            self._complain(ALERTING, complaint)
        else:
            self._complain(ALERTING, None)
        for worker in self._workers:
            worker.wake()
            self._complain(f"notify.{worker.destination.name}", worker.complaint)

    def _plan(self) -> None:
        bench, now, failures = self._pipeline.bench, times.now(), []
        current, pipeline = dict(open_alerts.current(bench, now)), self._pipeline
        setbacks = [*pipeline.setbacks, *filter(None, [pipeline.complaints.get("sealing")])]
        if own := self._self_alert.alert(pipeline.faults, setbacks, now):
            current[own.id] = own
        try:
            kept = self._pipeline.reports.shelf.listing() if self._wants_reports else []
        except FileNotFoundError:
            # An old report was deleted during the listing.
            kept = []
        with self._database.cursor() as cursor:

            def describe(ids: Sequence[str]) -> list[schemas.Incident]:
                stored = open_alerts.described(
                    cursor, bench, current, [key for key in ids if key != self_alerts.ID], now
                )
                return [self._self_alert.view()] * (self_alerts.ID in ids) + stored

            for dispatcher, worker in zip(self._dispatchers, self._workers, strict=True):
                try:
                    if lost := dispatcher.plan(current, describe, kept, now):
                        worker.note_loss(lost, "it was out of reach for too long")
                except Exception as error:
                    failures.append(error)
        if failures:
            raise failures[0]

    def _complain(self, key: str, complaint: str | None) -> None:
        if complaint:
            self._pipeline.complaints[key] = complaint
        else:
            self._pipeline.complaints.pop(key, None)

    def _obstacle(self) -> str | None:
        if not self._workers:
            return None
        if ALERTING in self._pipeline.complaints or time.monotonic() - self._planned > CUT_OFF_AFTER:
            return "alerting fails"
        alerting = [worker for worker in self._workers if worker.destination.route]
        cut_off = alerting and all(worker.failing_for > CUT_OFF_AFTER for worker in alerting)
        return "no destination can be reached" if cut_off else None

    async def _test(self, request: web.Request) -> web.Response:
        tests = [(one.destination.name, one.destination.kind, one.test) for one in self._workers]
        tests += [("heartbeat", "heartbeat", self._heartbeat.test)] if self._heartbeat else []
        if not tests:
            raise FleetviewError(
                "The collector has no destinations. Add a [notify.NAME] table to its settings, and restart it."
            )
        names, wanted = [name for name, _, _ in tests], request.query.get("name")
        if wanted is not None and wanted not in names:
            hint = suggestion(wanted, names) or f" There are: {', '.join(names)}."
            raise Refusal(404, f"No destination is named {wanted[:80]!r}.{hint}")
        chosen = [one for one in tests if wanted in (None, one[0])]
        errors = await asyncio.gather(*(test() for _, _, test in chosen))
        warnings = self._empty_pools()
        return json_response(
            [
                {"name": name, "kind": kind, "ok": error is None, "error": error, "warning": warnings.get(name)}
                for (name, kind, _), error in zip(chosen, errors, strict=True)
            ]
        )

    def _empty_pools(self) -> dict[str, str]:
        """By destination. A misspelt pool passes the test, and then matches no incident."""
        known = {host.pool for host in self._pipeline.bench.live_hosts() if host.pool}
        return {
            one.destination.name: f"No host is in the pool {min(empty)!r}.{suggestion(min(empty), known)}"
            for one in self._workers
            if one.destination.route and (empty := one.destination.route.pools - known)
        }
