"""What a baseline allows a key to be: a value, a pattern, or a range of versions."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fleetview_core.util.errors import FleetviewError

Parts = tuple[int, ...]

_COMPARISONS: dict[str, Callable[[Parts, Parts], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_BOUND = re.compile(r"(>=|<=|==|!=|>|<)\s*v?(\d(?:[\w.+-]*\w)?)(?:\.\*)?\s*(?:,\s*|$|(?=[<>!=]))")
_VERSION = re.compile(r"(?i)\d[\da-f]{0,11}(?![\da-z])(?:[._+-][\da-f]{1,12}(?![\da-z]))*(?:\.\d{1,12})?|\d{1,12}")
_LOOKS_LIKE_A_RANGE = re.compile(r"[<>!~^≥≤]|=[=<>]|\d[\d.]*\s*(\+$|(\.\.|\s-\s|\sto\s|[<>]))")


def parts(text: str) -> Parts:
    """Of the first version in the text. Read as hexadecimal, which a VBIOS needs and which keeps decimal order."""
    found = _VERSION.search(text)
    return tuple(int(part, 16) for part in re.split(r"[._+-]", found[0])) if found else ()


def is_same(one: str, other: str) -> bool:
    """Apart from case, and from zeros that do not count: 535.54.03 is 535.54.3, and 700.00 is 700."""
    if all(re.fullmatch(r"\d{1,12}(\.\d{1,12})*", text) for text in (one, other)):
        length = max(one.count("."), other.count(".")) + 1
        return _cut(parts(one), length) == _cut(parts(other), length)
    return one.casefold() == other.casefold()


def _cut(version: Parts, length: int) -> Parts:
    return (*version, *[0] * length)[:length]


@dataclass(frozen=True)
class Allowed:
    text: str
    bounds: tuple[tuple[str, Parts], ...] = ()
    is_pattern: bool = False

    @classmethod
    def parse(cls, text: str) -> "Allowed":
        text = text.strip()
        if not text:
            raise FleetviewError('it is empty. Write "none" for what must not be installed.')
        if _LOOKS_LIKE_A_RANGE.match(text):
            return cls(text, _bounds(text))
        return cls(text[1:].strip()) if text.startswith("=") else cls(text, is_pattern="*" in text)

    @staticmethod
    def literal(value: str) -> str:
        """The text that allows this value and no other."""
        is_plain = value and not (_LOOKS_LIKE_A_RANGE.match(value) or value.startswith("=") or "*" in value)
        return value if is_plain else f"= {value}"

    def admits(self, value: str) -> bool:
        """A bound compares as many parts as it has, so `<=570` admits 570.86.15."""
        if self.bounds:
            found = parts(value)
            return bool(found) and all(_COMPARISONS[sign](_cut(found, len(end)), end) for sign, end in self.bounds)
        if self.is_pattern:
            return fnmatchcase(value.casefold(), self.text.casefold())
        return is_same(value.strip(), self.text)


def _bounds(text: str) -> tuple[tuple[str, Parts], ...]:
    if _BOUND.sub("", text):
        raise FleetviewError(f'{text[:80]!r} is not a version range. Write it like ">=550.54, <571" or "570.*".')
    bounds = tuple((sign, parts(version)) for sign, version in _BOUND.findall(text))
    length = max(len(end) for _, end in bounds)
    # If anything is within the range, then so is its lowest member, which is at or just past a bound.
    candidates = [(0,), *(end for _, end in bounds), *((*end[:-1], end[-1] + 1) for _, end in bounds)]
    if not any(
        all(_COMPARISONS[sign](_cut(candidate, length)[: len(end)], end) for sign, end in bounds)
        for candidate in candidates
    ):
        raise FleetviewError(
            f'no version is within {text[:80]!r}. For either of two, write a list: ["550.*", "570.*"].'
        )
    return bounds
