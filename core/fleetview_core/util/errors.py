"""Errors that are shown to the operator."""

import re
from collections.abc import Iterable

_PADDING = re.compile(r"(?<!\d)0+(?=\d)")


class FleetviewError(Exception):
    """Its message names the cause and what to do, and is shown without a traceback."""


class NotForImport(FleetviewError):
    """No parser knows the format of a file. A file that a parser failed on raises FleetviewError."""


def suggestion(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A "Did you mean" sentence to append to a message, or nothing."""
    import difflib  # Only a mistake pays for the import.

    names, bare = list(known), _PADDING.sub("", word)
    # By its letters, gpu9 is as like gpu029 as gpu009.
    close = [name for name in names if name != word and _PADDING.sub("", name) == bare]
    close = close or difflib.get_close_matches(word, names, n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def first_line(error: Exception) -> str:
    return (str(error) or repr(error)).splitlines()[0][:300]
