"""The dashboard's colours and layout."""

import os

from rich.terminal_theme import TerminalTheme

DARK, LIGHT = "textual-dark", "textual-light"
WIDE = 130


def _terminal_theme(background: str, foreground: str, colours: str) -> TerminalTheme:
    back, fore, *eight = (
        (int(c[:2], 16), int(c[2:4], 16), int(c[4:], 16)) for c in (background, foreground, *colours.split())
    )
    return TerminalTheme(back, fore, eight, eight)


# What the colour names in `rendering` become.
ON_DARK = _terminal_theme("121212", "e0e0e0", "121212 ff6b68 62c073 f0c24b 8fa8ff d291e4 56c8d8 e0e0e0")
ON_LIGHT = _terminal_theme("e0e0e0", "1f1f1f", "1f1f1f b3140f 14692b 805200 2748b8 7b2d9b 00667a e0e0e0")

CSS = """
#heading { height: 2; background: $panel; }
#hints { dock: bottom; height: 1; background: $panel; }
#notice { height: auto; max-height: 4; padding: 0 1; display: none; }
BaseScreen { height: 1fr; }
.stale BaseScreen { opacity: 55%; }
.detail { border-top: solid $panel; }
.detail:focus { border-top: solid $primary; }
Pager.caption { height: 1; }
#filter { display: none; height: 1; border: none; padding: 0 1; background: $boost; }
Toast { width: auto; max-width: 76; padding: 0 1; }
.-wide FleetScreen #why { height: 6; }
.-wide FleetScreen #overview { height: 1fr; min-height: 10; layout: horizontal; border-top: solid $panel; }
.-wide FleetScreen FleetMap { width: 2fr; height: 1fr; }
.-wide FleetScreen #chart { width: 1fr; height: 1fr; max-height: 16; }
.-wide HostScreen #setup { display: block; }
.-wide HostScreen Horizontal Pager { width: 3fr; }
.-wide HostScreen #setup { width: 2fr; }
"""


def usual_theme() -> str:
    """Some terminals tell their background's colour number; 7 and 15 are white."""
    return LIGHT if os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15") else DARK
