"""The dashboard: a stack of views under one heading. Only background threads talk to the collector."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from rich.console import Group
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Static

from fleetview_core import schemas
from fleetview_core.client.collector import Client, Unreachable
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import MINUTE, SECOND, Micros
from fleetview_tui.app import heading, keys
from fleetview_tui.app.ordered_keys import OrderedKeys
from fleetview_tui.app.palette import Places
from fleetview_tui.render import common
from fleetview_tui.screens.availability import AvailabilityScreen
from fleetview_tui.screens.base import BaseScreen
from fleetview_tui.screens.drift import DriftScreen
from fleetview_tui.screens.events import EventsScreen
from fleetview_tui.screens.fleet import FleetScreen
from fleetview_tui.screens.host import HostScreen
from fleetview_tui.screens.hosts import HostsScreen
from fleetview_tui.screens.incidents import IncidentsScreen
from fleetview_tui.widgets import theme
from fleetview_tui.widgets.dialogs import Answers, Help, Question
from fleetview_tui.widgets.pager import Pager

TOP_VIEWS: dict[str, type[BaseScreen]] = {
    "Fleet": FleetScreen,
    "Hosts": HostsScreen,
    "Incidents": IncidentsScreen,
    "Events": EventsScreen,
    "Drift": DriftScreen,
    "Availability": AvailabilityScreen,
}
TICK_SECONDS = 0.25
# A large fleet is asked less often, so that dashboards leave the collector time for its agents.
REFRESH_SECONDS, LONGEST_REFRESH_SECONDS = 1.0, 4.0
# A slow answer must not hold up the next screen's, and a held key must not flood the collector.
MOST_IN_FLIGHT = 2

Result = TypeVar("Result")


@dataclass
class Answer:
    status: schemas.Status
    content: Any = None
    # Of the view's own question; the heading is still good.
    error: FleetviewError | None = None


class Dashboard(OrderedKeys):
    TITLE = "fleetview"
    CSS = theme.CSS
    COMMANDS: ClassVar = {Places}
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (theme.WIDE, "-wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number), f"top('{name}')") for number, name in enumerate(TOP_VIEWS, 1)),
        Binding("escape", "back"),
        Binding("left_square_bracket", "step(-1)"),
        Binding("right_square_bracket", "step(1)"),
        Binding("left_curly_bracket", "step(-30)"),
        Binding("right_curly_bracket", "step(30)"),
        Binding("t", "choose_time"),
        Binding("n", "now"),
        Binding("p", "pause"),
        Binding("r", "refresh"),
        Binding("T", "switch_theme"),
        Binding("colon", "command_palette"),
        Binding("question_mark", "help"),
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
    ]

    def __init__(self, client: Client, theme_name: str | None = None, at: Micros | None = None) -> None:
        super().__init__()
        self.client, self.freshness = client, heading.Freshness(client.url, times.now(), wanted_at=at)
        self.ansi_theme_dark, self.ansi_theme_light = theme.ON_DARK, theme.ON_LIGHT
        self.theme = {"dark": theme.DARK, "light": theme.LIGHT}.get(theme_name or "") or theme.usual_theme()
        self._tops: dict[str, BaseScreen] = {"Fleet": FleetScreen()}
        self._stack = [self._tops["Fleet"]]
        self._heading, self._hints = Pager(id="heading", can_focus=False), Pager(id="hints", can_focus=False)
        self._notice, self._body = Static(id="notice"), Container()
        self._asked = self._answered = 0
        # By number, the questions that still count.
        self._in_flight: set[int] = set()
        self._due, self._has_news = 0.0, False
        self._drawn: object = None

    @property
    def view(self) -> BaseScreen:
        return self._stack[-1]

    @property
    def may_act(self) -> bool:
        """Not with a viewer's token, and not on what is no longer so."""
        state = self.freshness
        in_the_past = state.shown_at or state.wanted_at or self.view.shown_at
        return bool(state.status and state.status["role"] == "operator") and not in_the_past

    @property
    def has_hosts(self) -> bool:
        return True

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._notice)
        with self._body:
            yield self.view
        yield self._hints

    def on_mount(self) -> None:
        self.set_interval(TICK_SECONDS, self._tick)
        self.call_after_refresh(self._enter)

    def on_resize(self) -> None:
        self.call_after_refresh(self.action_refresh)

    async def in_background(self, call: Callable[[Client], Result]) -> Result:
        """In a daemon thread, so that a call to a frozen collector cannot hold up quitting."""
        loop, client = asyncio.get_running_loop(), self.client
        done: asyncio.Future[Result] = loop.create_future()

        def settle(how: Callable[[Any], None], outcome: object) -> None:
            if not done.cancelled():
                how(outcome)

        def run() -> None:
            try:
                outcome: tuple[Callable[[Any], None], object] = done.set_result, call(client)
            except Exception as error:
                outcome = done.set_exception, error
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(settle, *outcome)

        threading.Thread(target=run, daemon=True).start()
        return await done

    async def open(self, view: BaseScreen) -> None:
        await self._go([*self._stack, view])

    async def open_host(self, name: str) -> None:
        await self.open(HostScreen(name))

    def commands(self) -> dict[str, str]:
        """The palette's, each with its action."""
        more = {"Go to a time": "choose_time", "Back to now": "now", "Light or dark": "switch_theme", "Keys": "help"}
        return {name: f"top('{name}')" for name in TOP_VIEWS} | more | {"Quit": "quit"}

    async def action_top(self, name: str) -> None:
        if name not in self._tops:
            self._tops[name] = TOP_VIEWS[name]()
        await self._go([self._tops[name]])

    async def action_back(self) -> None:
        if not self.view.undo():
            await (self._go(self._stack[:-1]) if len(self._stack) > 1 else self.action_top("Fleet"))

    def action_step(self, minutes: int) -> None:
        # A minute that has only just begun would count as the present.
        whole_minute = (self._collectors_time() - 2 * SECOND) // MINUTE * MINUTE
        start = self.freshness.wanted_at or whole_minute + MINUTE * (minutes == -1 or minutes > 0)
        self._travel(start + minutes * MINUTE)

    def action_now(self) -> None:
        self._travel(None)

    def action_choose_time(self) -> None:
        def moment(answers: Answers) -> Micros:
            return times.parse_moment(str(answers["Time"]) or "now", self._collectors_time())

        def go(answers: Answers | None) -> None:
            if answers:
                self._travel(moment(answers))

        explanation = "Such as 03:12, 2h (ago) or 2026-03-01 03:12, in this machine's zone."
        self.push_screen(Question("Show the fleet as it stood at", explanation, {"Time": ""}, moment), go)

    def action_pause(self) -> None:
        self.freshness.paused = not self.freshness.paused
        self.freshness.resumed = times.now()
        self._draw()

    def action_switch_theme(self) -> None:
        self.theme = theme.LIGHT if self.current_theme.dark else theme.DARK

    def action_help(self) -> None:
        self.push_screen(Help(keys.page(self.view.crumb, self.view.hints(), bool(self._own_hints()))))

    def action_refresh(self) -> None:
        self._has_news = True
        self._ask()
        self._draw()

    async def _go(self, stack: list[BaseScreen]) -> None:
        before, self._stack = self._stack, stack
        if before[-1] is not self.view:
            before[-1].leave()
            self._notice.display = False
        for view in before:
            if view not in stack and view not in self._tops.values():
                view.remove()
                _release_removed_widgets()
        if self.view.parent is None:
            await self._body.mount(self.view)
        self._enter()

    def _enter(self) -> None:
        # What it last showed may be of another time than the heading's.
        if self.view.answered and self.view.shown_at != self.freshness.shown_at:
            self.view.visible = False
        self.view.enter()
        self._draw()
        # A view asks for as much as it has room to show.
        self.call_after_refresh(self.action_refresh)

    def _collectors_time(self) -> Micros:
        state, now = self.freshness, times.now()
        return (
            times.from_iso(state.status["time"]) + now - state.answered if state.status and not state.shown_at else now
        )

    def _travel(self, at: Micros | None) -> None:
        self.freshness.wanted_at = at if at is not None and 0 < at < self._collectors_time() - SECOND else None
        self.action_refresh()

    def _tick(self) -> None:
        if not (self._in_flight or self.freshness.paused) and time.monotonic() >= self._due:
            self._ask()
        self._draw()

    def _ask(self) -> None:
        if len(self._in_flight) < MOST_IN_FLIGHT and self.view.is_mounted:
            self._asked, self._has_news = self._asked + 1, False
            self._in_flight.add(self._asked)
            self.run_worker(self._fetch(self._asked, self.view, self.freshness.wanted_at))

    def _start_over(self, freshness: heading.Freshness) -> None:
        """For another collector. Answers that the last one still owes neither show nor hold anything up."""
        freshness.wanted_at, self.freshness = self.freshness.wanted_at, freshness
        self._answered = self._asked
        self._in_flight.clear()

    def _status(self, client: Client, view: BaseScreen, at: str | None) -> schemas.Status:
        return client.status(at=at)

    def _own_hints(self) -> list[tuple[str, str]]:
        return []

    async def _fetch(self, number: int, view: BaseScreen, at: Micros | None) -> None:
        def fetch(client: Client) -> Answer:
            status = self._status(client, view, times.to_iso(at) if at else None)
            try:
                return Answer(status, view.fetch(client, status, status["time"] if at else None))
            except Unreachable:
                raise
            except FleetviewError as error:
                return Answer(status, error=error)

        started, state = time.monotonic(), self.freshness
        try:
            answer = await self.in_background(fetch)
            if number > self._answered and view is self.view:
                self._answered = number
                state.status, state.shown_at, state.answered, state.error = answer.status, at, times.now(), None
                self._show(view, answer)
        except FleetviewError as error:
            state.error = f"No answer from {state.url}. Retrying." if isinstance(error, Unreachable) else str(error)
        finally:
            self._in_flight.discard(number)
        took = time.monotonic() - started
        # The past changes only when late data comes.
        self._due = time.monotonic() + min(math.inf if at else max(REFRESH_SECONDS, 10 * took), LONGEST_REFRESH_SECONDS)
        if self._has_news:
            self._ask()
        self._draw()

    def _show(self, view: BaseScreen, answer: Answer) -> None:
        lines = [common.marked("critical", f"Collector: {error}") for error in answer.status["collector_errors"]]
        lines += [common.marked("unknown", str(answer.error))] if answer.error else []
        if lines:
            self._notice.update(Group(*lines))
        self._notice.display = bool(lines)
        view.visible = answer.error is None
        view.shown_at, view.answered = self.freshness.shown_at, times.now()
        if answer.error is None:
            view.show(answer.content)
            view.enter()

    def _draw(self) -> None:
        if not self._heading.is_attached:
            return
        now, width = times.now(), self.size.width - 2
        self.freshness.view_answered = self.view.answered
        self._body.set_class(self.freshness.is_stale(now) or self.freshness.view_is_behind, "stale")
        place = heading.tabs(TOP_VIEWS, self.view.crumb)
        if len(self._stack) > 1:
            place = common.plain(" › ".join(view.crumb for view in self._stack), "bold")
            place = place if place.cell_len < width - 16 else Text.assemble("…", place[17 - width :])
        shown = [("n", "Now"), ("[ ]", "Step")] if self.freshness.wanted_at else []
        shown += self._own_hints() + [(key, meaning) for key, meaning, _ in self.view.hints()]
        shown += [("esc", "Back")] * (len(self._stack) > 1) + [("t", "Time"), (":", "Jump"), ("q", "Quit")]
        top, bottom = heading.heading(self.freshness, place, width, now), heading.hints(shown, width)
        if (drawn := (top.renderables, bottom)) != self._drawn:
            self._drawn = drawn
            self._heading.show(top)
            self._hints.show(bottom)


def _release_removed_widgets() -> None:
    """A cache inside Textual keeps the drawn lines of the last 1,024 widgets, removed ones too."""
    with contextlib.suppress(ImportError, AttributeError):
        from textual._styles_cache import StylesCache

        StylesCache.get_inner_outer.cache_clear()
