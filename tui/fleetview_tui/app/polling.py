"""Keeps the current screen filled with one collector's answers. Only background threads talk to the collector."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Unreachable
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import Micros
from fleetview_tui.app.heading import Freshness
from fleetview_tui.render.common import marked
from fleetview_tui.screens.base import BaseScreen, Request, Update

# A large fleet is polled less often, so that dashboards leave the collector time for its agents.
REFRESH_SECONDS, LONGEST_REFRESH_SECONDS = 1.0, 4.0
# A slow answer must not delay the next screen's, and a held key must not flood the collector.
MOST_IN_FLIGHT = 2

Result = TypeVar("Result")


async def in_thread(call: Callable[[], Result]) -> Result:
    """Uses a daemon thread. Quitting would wait for a thread worker of Textual's, and so for a frozen collector."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)


class Poller:
    def __init__(
        self, client: Client, freshness: Freshness, status: Callable[[str | None], schemas.Status] | None = None
    ) -> None:
        """`status` replaces the client's own call for the status at a given time."""
        self.client, self.freshness = client, freshness
        self._status = status or (lambda at: client.status(at=at))
        self._requests: asyncio.Queue[None] = asyncio.Queue(maxsize=1)
        self._last_started = self._last_shown = self._in_flight = 0
        self._due = time.monotonic() + REFRESH_SECONDS

    def poll_now(self) -> None:
        if self._requests.empty():
            self._requests.put_nowait(None)

    def poll_if_due(self) -> None:
        if not (self._in_flight or self.freshness.paused) and time.monotonic() >= self._due:
            self.poll_now()

    async def run(self, current: Callable[[], BaseScreen | None], on_change: Callable[[], None]) -> None:
        """Serves one request at a time until it is cancelled. Start it `MOST_IN_FLIGHT` times."""
        while True:
            await self._requests.get()
            started, at = time.monotonic(), self.freshness.wanted_at
            self._in_flight += 1
            await self._poll(current, at)
            self._in_flight -= 1
            # The past changes only when late data arrives.
            wait = LONGEST_REFRESH_SECONDS if at else max(REFRESH_SECONDS, 10 * (time.monotonic() - started))
            self._due = time.monotonic() + min(wait, LONGEST_REFRESH_SECONDS)
            on_change()

    async def _poll(self, current: Callable[[], BaseScreen | None], at: Micros | None) -> None:
        number = self._last_started = self._last_started + 1
        screen, state = current(), self.freshness
        if screen is None:
            return
        try:
            status, update = await in_thread(partial(self._fetch, screen, at))
        except FleetviewError as failure:
            state.error = state.no_answer if isinstance(failure, Unreachable) else str(failure)
            return
        if number < self._last_shown or screen is not current():
            return
        self._last_shown = number
        state.status, state.shown_at, state.answered, state.error = status, at, times.now(), None
        screen.shown_at, screen.filled = at, state.answered
        notices = [marked("critical", f"Collector: {one}") for one in status["collector_errors"]]
        if isinstance(update, FleetviewError):
            notices.append(marked("unknown", str(update)))
        else:
            update()
        screen.show_notices(notices)
        screen.set_body_visible(callable(update))

    def _fetch(self, screen: BaseScreen, at: Micros | None) -> tuple[schemas.Status, Update | FleetviewError]:
        """If the collector refuses the screen's own request, the status is still good for the heading."""
        status = self._status(times.to_iso(at) if at else None)
        try:
            return status, screen.fetch(Request(self.client, status, status["time"] if at else None))
        except Unreachable:
            raise
        except FleetviewError as error:
            return status, error
