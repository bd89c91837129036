"""Empties one destination's outbox. Each destination has its own, so a slow one delays no other."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable

from fleetview_collector.alerting.destinations import Destination
from fleetview_collector.model.clock import Clock
from fleetview_collector.model.messages import Message, NotSent, SentAlert
from fleetview_collector.reports.report_store import ReportStore
from fleetview_collector.store.state.outbox import Outbox
from fleetview_core.util.text import counted

log = logging.getLogger(__name__)

FIRST_RETRY = 1.0
LONGEST_RETRY = 60.0
# Alertmanager keeps alerts in memory only.
RESEND_EVERY = 60.0
# How long `status` tells of messages that were given up.
LOSS_SHOWN_FOR = 6 * 3600.0

_TEST_TEXT = "This is a test from `fleetview notify test`. Nothing is wrong."


class DeliveryWorker:
    def __init__(
        self,
        destination: Destination,
        outbox: Outbox,
        kept_reports: ReportStore,
        firing: Callable[[], list[SentAlert]],
        clock: Clock,
    ) -> None:
        self.destination, self.outbox = destination, outbox
        self._kept_reports, self._firing = kept_reports, firing
        self.lost, self._clock = 0, clock
        self.failure: str | None = None
        self._failing_since = self._lost_at = self._resend_at = self._not_before = 0.0
        self._retry, self._loss = FIRST_RETRY, ""
        self._woken, self._sending = asyncio.Event(), asyncio.Lock()
        self._newest_seen, self._failures = "", Counter[str]()

    @property
    def failing_for(self) -> float:
        return time.monotonic() - self._failing_since if self.failure else 0

    @property
    def problem(self) -> str | None:
        name = self.destination.name
        if self.failure:
            waiting = counted(len(self.outbox.waiting), "message")
            return f"Alerts do not reach {name}: {self.failure} ({waiting} waiting)"
        if self.outbox.store_error:
            return f"Alerts for {name} would not survive a restart: {self.outbox.store_error}"
        if self.lost and time.monotonic() - self._lost_at < LOSS_SHOWN_FOR:
            return f"{counted(self.lost, 'message')} never reached {name}: {self._loss}"
        return None

    def wake(self) -> None:
        """A new message is tried at once, unless the destination has asked for a pause."""
        newest = next(reversed(self.outbox.waiting), None)
        if newest and newest.id != self._newest_seen:
            self._newest_seen = newest.id
            if time.monotonic() >= self._not_before:
                self._woken.set()

    def note_loss(self, count: int, reason: str) -> None:
        self.lost, self._lost_at, self._loss = self.lost + count, time.monotonic(), reason
        log.error("Gave up on %s for %s: %s", counted(count, "message"), self.destination.name, reason)

    async def test(self) -> str | None:
        """Sends past the outbox, and returns why that failed."""
        key, severity = f"fleetview-test-{secrets.token_hex(4)}", "info"
        if route := self.destination.route:
            # So that it takes the way that a real alert would.
            severity = route.severity.value
        try:
            await self._send(Message("test", self._clock(), "[TEST] fleetview", _TEST_TEXT, severity, keys=[key]))
        except NotSent as refusal:
            return str(refusal)
        self.failure, self._resend_at = None, 0
        self._woken.set()
        return None

    async def run_forever(self) -> None:
        while True:
            self._woken.clear()
            pause = await self._deliver_next()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._woken.wait()

    async def _deliver_next(self) -> float:
        """Returns the seconds to pause."""
        queued = message = self.outbox.next(self._failures)
        if message is None:
            self._failures.clear()
            if not self.destination.sender.tracks_alerts:
                return RESEND_EVERY
            if (left := self._resend_at - time.monotonic()) > 0:
                return left
            message = Message("alerts", self._clock(), alerts=self._firing())
        try:
            await self._send(message)
        except NotSent as refusal:
            if not (refusal.final and queued):
                self._failures.update([queued.id] if queued else [])
                return self._back_off(refusal)
            self.note_loss(1, str(refusal))
        if self.failure:
            log.info("%s answers again", self.destination.name)
            # An Alertmanager that was away may have lost what it knew.
            self._resend_at = 0
        self.failure, self._retry = None, FIRST_RETRY
        if queued:
            await asyncio.to_thread(self.outbox.remove, queued)
        else:
            self._resend_at = time.monotonic() + RESEND_EVERY
        return 0

    def _back_off(self, refusal: NotSent) -> float:
        if self.failure != str(refusal):
            log.warning("Alerts do not reach %s: %s", self.destination.name, refusal)
        self._failing_since = self._failing_since if self.failure else time.monotonic()
        self.failure, self._not_before = str(refusal), time.monotonic() + refusal.retry_after
        pause, self._retry = self._retry, min(2 * self._retry, LONGEST_RETRY)
        return max(pause, refusal.retry_after)

    async def _send(self, message: Message) -> None:
        try:
            kept = await asyncio.to_thread(self._kept_reports.read, message.report["id"]) if message.report else None
            if message.report and not kept:
                raise NotSent(f"the report {message.report['id']} is no longer kept", final=True)
            async with self._sending:
                await self.destination.sender.send(message, kept[1] if kept else None)
        except NotSent:
            raise
        except Exception as error:
            # Only its type, because its text may quote the URL.
            raise NotSent(f"sending failed ({type(error).__name__})") from None
