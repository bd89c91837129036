"""The dashboard's colours."""

import os

from rich.terminal_theme import TerminalTheme

# From this many columns on, a screen has the CSS class `-wide`.
WIDE = 130


def _terminal_theme(background: str, foreground: str, colours: str) -> TerminalTheme:
    back, fore, *eight = (
        (int(c[:2], 16), int(c[2:4], 16), int(c[4:], 16)) for c in (background, foreground, *colours.split())
    )
    return TerminalTheme(back, fore, eight, eight)


# What the colour names in `render` become.
ON_DARK = _terminal_theme("121212", "e0e0e0", "121212 ff6b68 62c073 f0c24b 8fa8ff d291e4 56c8d8 e0e0e0")
ON_LIGHT = _terminal_theme("e0e0e0", "1f1f1f", "1f1f1f b3140f 14692b 805200 2748b8 7b2d9b 00667a e0e0e0")


def choose(wanted: str | None) -> str:
    """By default it follows the terminal, if that reports its background colour. 7 and 15 are white."""
    is_white = os.environ.get("COLORFGBG", "").rpartition(";")[2] in ("7", "15")
    return "textual-light" if wanted == "light" or (is_white and wanted != "dark") else "textual-dark"
