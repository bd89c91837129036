"""The page that `?` opens."""

from collections.abc import Iterable

from rich.console import RenderableType

from fleetview_tui.render import common
from fleetview_tui.render.common import labelled, plain, titled

EVERYWHERE = (
    ("1 to 6", "Fleet, hosts, incidents, events, drift, availability"),
    ("j k g G", "Move; the arrows, Page Up and Page Down too"),
    ("tab  esc", "The next pane; clear the filter, or go back"),
    ("[ ]  { }", "Step through time by a minute; by half an hour"),
    ("t  n", "Go to a time, such as 03:12; come back to now"),
    (":  ctrl+p", "Jump to any host or screen"),
    ("p  r  T", "Pause; refresh; light or dark"),
    ("q", "Quit"),
)
FILTERS = (
    ("gpu[01-16] xid", "Host lists and text; every term must hold"),
    ("pool:a,b !model:A100", "Fields; `!` inverts. Also driver: cause: state: severity: owner: code:"),
)


def page(view: str, own: Iterable[tuple[str, str, str]], has_sites: bool = False) -> RenderableType:
    """`own` has each of the view's keys, its hint, and what it does."""
    here = [(key, meaning) for key, _, meaning in own]
    everywhere = [("0", "All sites")] * has_sites + list(EVERYWHERE)
    sections = [(view, here), ("Everywhere", everywhere), ("Filters", list(FILTERS) * ("/" in dict(here)))]
    return common.spaced(
        titled(title, labelled((key, plain(meaning)) for key, meaning in rows)) for title, rows in sections if rows
    )
