"""Delivers the spool over OTLP/HTTP, in a thread of its own. The collector gets the newest first."""

import contextlib
import gzip
import http.client
import logging
import random
import threading
import time
from collections.abc import Callable
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from fleetview_agent.export.endpoints import Endpoint, Endpoints
from fleetview_agent.export.spool import Entry, Signal, Spool
from fleetview_core import __version__
from fleetview_core.client.discovery import Address, why_unreachable
from fleetview_core.model import wire
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.folders import write_atomically
from fleetview_core.util.retry_after import seconds_to_wait
from fleetview_core.util.text import printable
from fleetview_core.util.times import Micros

log = logging.getLogger(__name__)

FIRST_BACKOFF, LONGEST_BACKOFF = 0.5, 15.0
LONGEST_RETRY_AFTER = 300.0
BATCH_ENTRIES, BATCH_BYTES = 32, 2**19

# Only these say that the data itself is at fault. A wrong token or URL gets corrected, so the data waits for that.
_BAD_DATA = (400, 413)
# Any other receiver gets a second try where OTLP allows one, and while its credentials are being corrected.
_WORTH_A_RETRY = (401, 403, 429, 502, 503, 504)
_ADVICE = {
    401: "the token is missing or wrong",
    403: "this token may not send, or not for this host's name",
    404: "the server does not accept OTLP at that path",
}


class _RetryLater(Exception):
    def __init__(self, reason: str, retry_after: float = 0, is_busy: bool = False) -> None:
        super().__init__(reason)
        self.retry_after, self.is_busy = retry_after, is_busy


class _Retry(NamedTuple):
    # Monotonic times: for urgent data, and for any other.
    earliest: float
    usual: float
    backoff: float
    # The collector has put off only a backlog, so newer data need not wait.
    backlog_only: bool = False

    def start(self, urgent: bool) -> float:
        return self.earliest if urgent else self.usual


class Sender:
    def __init__(
        self,
        spool: Spool,
        endpoints: Endpoints,
        token: Callable[[], str | None],
        store_file: Path,
        is_collector: bool = True,
    ) -> None:
        self._is_collector = is_collector
        self.spool, self._endpoints, self._find_token = spool, endpoints, token
        self.url = next(iter(endpoints.values())).address.url
        self._token = token()
        self._connections: dict[Address, http.client.HTTPConnection] = {}
        self.last_delivery: Micros | None = None
        self.problem: str | None = None
        # How far this host's clock is ahead of the receiver's, to within a few seconds, and when that was.
        self.clock_ahead: tuple[Micros, float] = (0, 0.0)
        self._has_work, self._urgent = threading.Event(), threading.Event()
        self._stopping = False
        self._store_file = store_file
        self._store_id: str | None = None
        with contextlib.suppress(OSError):
            self._store_id = store_file.read_text(errors="replace")
        self._last_logged: str | None = None
        self._refused, self._sent = "", dict[Signal, int]()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self.store_changed = threading.Event()

    def start(self) -> None:
        self._thread.start()

    def send(self, signal: Signal, payload: bytes) -> None:
        if payload and signal in self._endpoints:
            self.spool.add(signal, payload)

    def status(self) -> dict[str, object]:
        return {
            "url": self.url,
            "last_delivery": self.last_delivery and times.to_iso(self.last_delivery),
            "problem": self.problem,
            "spool_requests": len(self.spool),
            "spool_bytes": self.spool.size,
        }

    def wake(self, urgent: bool = False) -> None:
        """Urgency cuts a backoff short, though not a pause that the collector asked for."""
        self._has_work.set()
        if urgent:
            self._urgent.set()

    def stop(self, seconds: float) -> None:
        """What is not delivered by then stays in the spool."""
        self._stopping = True
        self.wake(urgent=True)
        self._thread.join(seconds)

    def _run(self) -> None:
        """Each signal backs off by itself, so that a receiver which takes only one of them still gets that."""
        retries: dict[Signal, _Retry] = {}
        while True:
            self._has_work.clear()
            urgent, stopping, now = self._urgent.is_set(), self._stopping, time.monotonic()
            self._urgent.clear()
            waiting = [signal for signal in self._endpoints if self.spool.count(signal)]
            starts = {one: retries[one].start(urgent) if one in retries else now for one in waiting}
            due = [signal for signal in waiting if starts[signal] <= now]
            fresh = [one for one in waiting if (one in due or retries[one].backlog_only) and self._has_fresh(one)]
            self._send_due(fresh, due, retries)
            if (due or fresh) and not (stopping and all(signal in retries for signal in due + fresh)):
                continue
            if stopping:
                return
            if urgent:
                retries = {signal: retry._replace(usual=retry.earliest) for signal, retry in retries.items()}
            self._has_work.wait(min(starts.values()) - now if starts else None)

    def _has_fresh(self, signal: Signal) -> bool:
        return self._is_collector and self.spool.latest(signal) > self._sent.get(signal, 0)

    def _send_due(self, fresh: list[Signal], due: list[Signal], retries: dict[Signal, _Retry]) -> None:
        failed: set[Signal] = set()
        # The latest request goes alone, because a collector that is busy with backlogs still accepts that.
        for signal, latest_only in [(one, True) for one in fresh] + [(one, False) for one in due]:
            if signal in failed:
                continue
            try:
                self._deliver(signal, entries := self._next_entries(signal, latest_only))
            except _RetryLater as error:
                failed.add(signal)
                retry = self._schedule_retry(error, retries.get(signal))
                retries[signal] = retry._replace(backlog_only=error.is_busy and not latest_only)
            else:
                if latest_only and entries:
                    self._sent[signal] = entries[0].number
        for signal in set(due) - failed:
            retries.pop(signal, None)
        if not retries and due and self.last_delivery:
            self.problem = None
            self._log_once(logging.INFO, f"Delivering to {self.url}")

    def _next_entries(self, signal: Signal, latest_only: bool) -> list[Entry]:
        if not self._is_collector:
            # Prometheus and its kind refuse a sample that is older than one they have.
            return self.spool.oldest(signal, BATCH_ENTRIES, BATCH_BYTES)
        return self.spool.newest(signal, 1 if latest_only else BATCH_ENTRIES, BATCH_BYTES)

    def _schedule_retry(self, error: _RetryLater, before: _Retry | None) -> _Retry:
        self.problem = str(error)
        self._log_once(
            logging.WARNING,
            f"Cannot deliver to {self.url}: {error}. The data is kept on disk, and the agent will try again.",
        )
        with contextlib.suppress(FleetviewError):
            self._token = self._find_token()
        backoff = min(2 * before.backoff, LONGEST_BACKOFF) if before else FIRST_BACKOFF
        earliest = time.monotonic() + max(FIRST_BACKOFF / 2, error.retry_after * random.uniform(1, 1.5))
        return _Retry(earliest, earliest + (0 if error.retry_after else random.uniform(0, backoff)), backoff)

    def _deliver(self, signal: Signal, entries: list[Entry]) -> None:
        if not entries:
            return
        # Protobuf requests laid end to end are one request.
        response, body = self._post(self._endpoints[signal], b"".join(entry.payload for entry in entries))
        status = response.status
        if 200 <= status < 300:
            for entry in entries:
                self.spool.remove(signal, entry.number)
            self._acknowledged(response, body)
        elif status not in _BAD_DATA and (self._is_collector or status in _WORTH_A_RETRY):
            reason = _ADVICE.get(status, printable(response.reason))
            wait = seconds_to_wait(response.getheader("Retry-After", ""), LONGEST_RETRY_AFTER)
            raise _RetryLater(f"HTTP {status}, {reason}", wait, is_busy=status == 429)
        elif len(entries) > 1 and status in _BAD_DATA:
            for entry in entries:
                self._deliver(signal, [entry])
        elif self._is_collector and response.getheader("Content-Type") != wire.PROTOBUF and status == 400:
            raise _RetryLater("HTTP 400 from a server that does not accept OTLP")
        else:
            who = "the collector" if self._is_collector else self.url
            for entry in entries:
                self.spool.discard(signal, entry.number, f"{who} refused {signal} with HTTP {status}")

    def _post(self, endpoint: Endpoint, body: bytes) -> tuple[http.client.HTTPResponse, bytes]:
        headers = {"Content-Type": wire.PROTOBUF, "User-Agent": f"fleetview/{__version__}", **dict(endpoint.headers)}
        if endpoint.compress:
            headers["Content-Encoding"], body = "gzip", gzip.compress(body, 6)
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        while True:
            # A kept connection may have been closed by the other side, which deserves one more try at once.
            kept = self._connections.pop(endpoint.address, None)
            try:
                connection = kept or endpoint.address.connection(endpoint.timeout)
            except FleetviewError as error:
                raise _RetryLater(str(error)) from None
            try:
                connection.request("POST", endpoint.path, body, headers)
                response = connection.getresponse()
                answer, self._connections[endpoint.address] = response.read(4 * 2**20), connection
                return response, answer
            except (OSError, http.client.HTTPException) as error:
                connection.close()
                if not kept:
                    raise _RetryLater(why_unreachable(error)) from None

    def _acknowledged(self, response: http.client.HTTPResponse, body: bytes) -> None:
        self.last_delivery = times.now()
        with contextlib.suppress(ValueError):
            theirs, measured = (
                times.from_datetime(parsedate_to_datetime(response.getheader("Date", ""))),
                time.monotonic(),
            )
            self.clock_ahead = times.now() - theirs, measured
        store_id = response.getheader(wire.STORE_HEADER, "")
        if store_id != self._store_id:
            if self._store_id is not None:
                self.store_changed.set()
            self._store_id = store_id
            with contextlib.suppress(OSError):
                write_atomically(self._store_file, store_id.encode(), durable=False)
        with contextlib.suppress(DecodeError):
            # The answers to metrics and to logs are laid out alike.
            refused = ExportMetricsServiceResponse.FromString(body).partial_success.error_message
            if refused and refused != self._refused:
                log.warning("The collector refused some data: %s", printable(refused))
                self._refused = refused

    def _log_once(self, level: int, message: str) -> None:
        if message != self._last_logged:
            log.log(level, "%s", message)
        self._last_logged = message
