"""The two lines at the top, which always say how old the view is, and the keys at the bottom."""

from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Group
from rich.text import Text

from fleetview_core import schemas
from fleetview_core.util import times
from fleetview_core.util.times import MINUTE, SECOND, Micros
from fleetview_tui.render import common
from fleetview_tui.render.common import marked, plain

# With no answer for this long, the view is marked stale even though no call has failed yet.
STALE_AFTER = 8 * SECOND


@dataclass
class Freshness:
    url: str
    answered: Micros
    status: schemas.Status | None = None
    # The past time that `status` is of, and the one that the operator has since asked for.
    shown_at: Micros | None = None
    wanted_at: Micros | None = None
    error: str | None = None
    paused: bool = False
    resumed: Micros = 0
    # A view that the operator comes back to shows what it had, until its next answer.
    view_answered: Micros = 0
    # Its name, where there are several.
    site: str | None = None

    @property
    def view_is_behind(self) -> bool:
        return 0 < self.view_answered < self.answered - STALE_AFTER

    def is_stale(self, now: Micros) -> bool:
        return self.error is not None or (now - max(self.answered, self.resumed) > STALE_AFTER and not self.paused)


def heading(state: Freshness, place: Text, width: int, now: Micros) -> Group:
    status, waited = state.status, now - state.answered
    first = common.headline(status) if status else plain(f"Connecting to {state.url}")
    if state.is_stale(now):
        if status:
            first = marked("unknown", f"STALE: {status['headline']} {times.format_duration(waited)} ago")
        place = plain(state.error or f"No answer from {state.url}. Retrying.", "bold")
    elif state.shown_at:
        first = Text.assemble((f" AT {times.format_local(state.shown_at, now)} ", "bold reverse"), " ", first)
    if state.site:
        first = Text.assemble(plain(f" {state.site} ", "bold reverse"), " ", first)
    age = _age(state, now)
    place = common.cut(place.copy(), max(1, width - age.cell_len - 1))
    return Group(common.cut(first, width), Text.assemble(place, " " * (width - place.cell_len - age.cell_len), age))


def tabs(names: Iterable[str], current: str) -> Text:
    return Text("  ").join(
        Text(f"{number} {name}", "bold underline" if name == current else "dim") for number, name in enumerate(names, 1)
    )


def hints(keys: Iterable[tuple[str, str]], width: int) -> Text:
    """As many as fit, and always the key for the rest."""
    line, last = Text(), Text.assemble(("?", "bold"), (" Keys", "dim"))
    for key, meaning in keys:
        hint = Text.assemble((key, "bold"), (f" {meaning}  ", "dim"))
        if line.cell_len + hint.cell_len + last.cell_len <= width:
            line.append(hint)
    return line.append(last)


def _age(state: Freshness, now: Micros) -> Text:
    status, waited = state.status, now - (state.view_answered if state.view_is_behind else state.answered)
    if state.wanted_at != state.shown_at:
        return Text(f"to {times.format_local(state.wanted_at, now) if state.wanted_at else 'now'}...", "bold")
    if state.shown_at:
        return Text(f"{times.format_duration(now - state.shown_at)} ago", "bold")
    if state.paused:
        return Text(f"PAUSED {times.format_duration(waited)}", "bold reverse")
    if not (status and status["last_reading"]):
        return Text("no data", "dim")
    # By the collector's clock, which this machine's need not match.
    age = times.from_iso(status["time"]) - times.from_iso(status["last_reading"]) + waited
    return Text(f"data {times.format_duration(age)} old", "dim" if age < MINUTE else "bold yellow")
