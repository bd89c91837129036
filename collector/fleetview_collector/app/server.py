"""Starts and stops the collector."""

import asyncio
import contextlib
import ipaddress
import logging
import math
import os
import re
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

import duckdb
from aiohttp import web

from fleetview_collector.alerting.notifier import Notifier
from fleetview_collector.alerting.self_alerts import Outage
from fleetview_collector.api import http
from fleetview_collector.api.archive_routes import ArchiveRoutes
from fleetview_collector.api.drift_routes import DriftRoutes
from fleetview_collector.api.fleet_routes import FleetRoutes
from fleetview_collector.api.incident_routes import IncidentRoutes
from fleetview_collector.api.otlp_routes import OtlpRoutes
from fleetview_collector.api.prometheus_routes import PrometheusRoutes
from fleetview_collector.api.report_routes import ReportRoutes
from fleetview_collector.api.storage_routes import StorageRoutes
from fleetview_collector.api.store_routes import StoreRoutes
from fleetview_collector.api.tls import Certificate
from fleetview_collector.api.tokens import Tokens
from fleetview_collector.app import runtime
from fleetview_collector.app.housekeeping import Housekeeper
from fleetview_collector.app.pipeline import ALERTING, Pipeline
from fleetview_collector.ingest.dcgm.scraper import Scraper
from fleetview_collector.store.db import migrations
from fleetview_collector.store.db.database import Database, how_to_mend
from fleetview_core.client import discovery
from fleetview_core.config.settings import CollectorSettings, Settings
from fleetview_core.util import lockfile
from fleetview_core.util.errors import FleetviewError, first_line
from fleetview_core.util.sdnotify import ServiceManager

log = logging.getLogger(__name__)

# A small fleet is analysed before the first request is answered; a large one does not hold up its agents.
FIRST_ANALYSIS_SECONDS = 5
REOPEN_SECONDS = 3
RESTART_AFTER_ALERT_SECONDS = 30
IDLE_CONNECTION_SECONDS = 120


def run(settings: Settings) -> None:
    """Serves until SIGINT or SIGTERM."""
    runtime.run(_until_signalled(settings))


async def _until_signalled(settings: Settings) -> None:
    stop, systemd = asyncio.Event(), ServiceManager()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    async def wait(*events: asyncio.Event, seconds: float = math.inf, pipeline: Pipeline | None = None) -> None:
        waits, end = [asyncio.create_task(event.wait()) for event in events], time.monotonic() + seconds
        while not any(event.is_set() for event in events) and (left := end - time.monotonic()) > 0:
            if pipeline:
                systemd.show("; ".join(pipeline.faults) or pipeline.cannot_alert or "Running")
                outage.tell(pipeline.cannot_alert) if pipeline.cannot_alert else outage.end()
            # A restart does not mend a full disk, and would end the alerts about it.
            if not (pipeline and pipeline.needs_restart):
                systemd.alive()
            await asyncio.wait(waits, timeout=min(left, systemd.seconds, 10), return_when=asyncio.FIRST_COMPLETED)
        await _cancel(waits)

    has_served, outage = False, Outage(settings)
    while not stop.is_set():
        problem = "The database failed"
        try:
            async with _running(settings) as (url, pipeline):
                log.info("Listening on %s; data and tokens are in %s", url, settings.collector.data)
                systemd.ready()
                has_served = True
                # The same port again, if it was left to chance.
                settings.collector.listen = f"{settings.collector.listen.rpartition(':')[0]}:{url.rpartition(':')[2]}"
                await wait(stop, pipeline.is_down, pipeline=pipeline)
                problem = next(iter(pipeline.faults), problem)
        except (FleetviewError, duckdb.Error, OSError) as error:
            problem = str(error) if isinstance(error, FleetviewError) else first_line(error)
            if isinstance(error, duckdb.Error):
                problem += f" {how_to_mend(Path(settings.collector.data))}"
            if not has_served:
                raise FleetviewError(problem) from None
            outage.tell(problem)
        if not stop.is_set():
            log.error("%s. Opening the database again in %d s.", problem.rstrip("."), REOPEN_SECONDS)
            systemd.show(problem)
            async with _apologising(settings.collector, problem):
                await wait(stop, seconds=REOPEN_SECONDS)
    systemd.stopping()


@contextlib.asynccontextmanager
async def _apologising(settings: CollectorSettings, problem: str) -> AsyncIterator[None]:
    async def answer(request: web.BaseRequest) -> web.Response:
        return http.error_response(request, 503, f"The collector cannot use its database. {problem}")

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=1)
    await runner.setup()
    context = Certificate(settings).context if settings.tls_cert else None
    await web.SockSite(runner, _bind(*_parse_listen(settings.listen)), ssl_context=context).start()
    try:
        yield
    finally:
        await runner.cleanup()


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[str]:
    """Gives the URL once requests are answered."""
    async with _running(settings) as (url, _):
        yield url


@contextlib.asynccontextmanager
async def _running(settings: Settings) -> AsyncIterator[tuple[str, Pipeline]]:
    data = Path(settings.collector.data)
    host, port = _parse_listen(settings.collector.listen)
    own = settings.collector
    if settings.archive.url and not settings.archive.site:
        raise FleetviewError("An archive needs this site's name. Give --site NAME.")
    certificate = Certificate(own) if own.tls_cert or own.tls_key else None
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.enter_context(lockfile.claim(data, "collector", migrations.format_version()))
        listener = cleanup.enter_context(_bind(host, port))
        tokens, database = Tokens(data), Database(data)
        cleanup.callback(database.close)
        pipeline = Pipeline(database, settings)
        cleanup.callback(pipeline.close)
        housekeeper = cleanup.enter_context(contextlib.closing(Housekeeper(database, pipeline)))
        uploader = None
        if settings.archive.url:
            from fleetview_collector.archive.uploader import Uploader  # It needs the cluster extra.

            uploader = cleanup.enter_context(contextlib.closing(Uploader(database, pipeline)))
        notifier, scraper = Notifier(database, pipeline), Scraper(pipeline)
        first_analysis = asyncio.create_task(pipeline.diagnose())
        loops: dict[str, Callable[[], Awaitable[None]]] = {
            "commit": pipeline.commit_forever,
            "diagnosis": pipeline.diagnose_forever,
            "analysis": pipeline.run_jobs_forever,
            "housekeeping": housekeeper.run_forever,
            ALERTING: notifier.run_forever,
            "scraping": scraper.run_forever,
            **({"certificate": partial(certificate.renew_forever, pipeline.complaints)} if certificate else {}),
            **({"archive": uploader.run_forever} if uploader else {}),
        }
        patience = settings.alerts.group_wait + RESTART_AFTER_ALERT_SECONDS
        watched = (_watched(name, loop, pipeline, patience) for name, loop in loops.items())
        tasks = [first_analysis, *map(asyncio.create_task, watched)]
        cleanup.push_async_callback(_cancel, tasks)
        await asyncio.wait([first_analysis], timeout=FIRST_ANALYSIS_SECONDS)

        app = web.Application(
            middlewares=[http.guard(tokens, pipeline.refusals)], client_max_size=http.MAX_BODY_BYTES + 1
        )
        app.add_routes(OtlpRoutes(pipeline, database.store_id).table())
        for routes in (StoreRoutes, FleetRoutes, IncidentRoutes, DriftRoutes, ReportRoutes, PrometheusRoutes):
            app.add_routes(routes(database, pipeline).table())
        app.add_routes([*notifier.routes(), *StorageRoutes(database, pipeline, housekeeper).table()])
        app.add_routes(ArchiveRoutes(database, pipeline, housekeeper, uploader).table())
        # The long request line is for host lists.
        runner = web.AppRunner(
            app,
            access_log=None,
            auto_decompress=False,
            shutdown_timeout=5,
            keepalive_timeout=IDLE_CONNECTION_SECONDS,
            max_line_size=2**18,
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        url = ("https://" if certificate else "http://") + _local_address(listener)
        served = certificate.keep_copy(database.scratch / "served.pem") if certificate else None
        cleanup.enter_context(discovery.announced(url, data, served))
        await web.SockSite(
            runner, listener, backlog=4096, ssl_context=certificate.context if certificate else None
        ).start()
        if not certificate and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
            log.warning(
                "Serving PLAIN HTTP on %s: anyone on the network can read the tokens and the data. "
                "Give --tls-cert and --tls-key.",
                own.listen,
            )
        yield url, pipeline


async def _watched(name: str, loop: Callable[[], Awaitable[None]], pipeline: Pipeline, patience: float) -> None:
    """A loop that dies is told of, and then everything is started again."""
    try:
        await loop()
    except Exception as error:
        log.exception("The %s loop has died", name)
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        pipeline.dead_loops[name] = f"The collector's {name} loop has died: {first_line(error)}"
        await asyncio.sleep(patience)
        pipeline.is_down.set()


async def _cancel(tasks: Sequence[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _parse_listen(listen: str) -> tuple[str, int]:
    found = re.fullmatch(r"\[?(.*?)\]?:([0-9]{1,5})", listen)
    if not found or int(found[2]) > 65535:
        raise FleetviewError(f"Cannot listen on {listen!r}. Write it as HOST:PORT, such as 127.0.0.1:4318.")
    return found[1], int(found[2])


def _bind(host: str, port: int) -> socket.socket:
    """Bound but not yet listening, so that callers are refused until the collector is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, TypeError) as error:
        listener.close()
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise FleetviewError(
            f"Cannot listen on {host}:{port}: {reason}. Choose another address with --listen."
        ) from None
    return listener


def _local_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
