"""Finds a CSV log's separator and header, and what each column holds."""

import csv
import re
from dataclasses import dataclass

from fleetview_core.parsers.smi import values
from fleetview_core.parsers.smi.values import (
    CONFIG_NAMES,
    IDENTITY_NAMES,
    MAX_CELL_LENGTH,
    METRIC_BY_ALIAS,
    UNIT_NAMES,
    field_name,
)

TIME, DATE, ELAPSED, HOST_NAME = "timestamp", "date", "elapsed", "hostname"
# In seconds.
TIME_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minutes"), 60.0),
    **{"hours": 3600.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9},
}

_SPECIAL = {
    **dict.fromkeys(("timestamp", "time", "ts", "datetime", "date_time", "time_stamp", "epoch", "unix_time"), TIME),
    **dict.fromkeys(("timestamp_utc", "time_utc", "timestamp_iso", "wall_time"), TIME),
    "date": DATE,
    **dict.fromkeys(("elapsed", "elapsed_time", "time_elapsed", "runtime", "relative_time", "rel_time"), ELAPSED),
    **dict.fromkeys(("t", "t_rel", "seconds", "sec", "secs"), ELAPSED),
    **dict.fromkeys(("hostname", "host", "node", "host_name"), HOST_NAME),
}
_KNOWN = {*METRIC_BY_ALIAS, *IDENTITY_NAMES, *CONFIG_NAMES}
_SYNONYMS = {"temp": "temperature", "mem": "memory", "util": "utilization", "utilisation": "utilization"}
_SYNONYMS |= {"clk": "clock", "clocks": "clock", "pwr": "power"}
_SEPARATORS = ",;\t|"
_LINES_ABOVE_HEADER = 50


def _words(name: str) -> frozenset[str]:
    return frozenset(_SYNONYMS.get(word, word) for word in re.split("[_/]", name)) - {"gpu", "current"}


_BY_WORDS = {_words(alias): alias for alias in reversed(METRIC_BY_ALIAS) if "/" not in alias}


@dataclass(frozen=True)
class Column:
    title: str
    # The field that it holds, or None for a column that fleetview has no use for.
    name: str | None
    unit: str = ""


@dataclass(frozen=True)
class Header:
    columns: list[Column]
    separator: str
    # Of the first line after the header.
    first_row: int


def split(line: str, separator: str) -> list[str]:
    if '"' in line:
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:
            pass
    return [cell.strip() for cell in line.split(separator)]


def likely_separator(line: str) -> str:
    """A comma only if nothing else, because it may be a decimal mark."""
    return next((mark for mark in "\t;|" if mark in line), ",")


def column(title: str) -> Column:
    if len(title) > MAX_CELL_LENGTH:
        return Column(title[:40], None)
    unit = ""
    text = title.strip().lstrip("#").strip()
    if bracketed := re.search(r"[\[(] ?°?([^\])]*?) ?[\])]$", text):
        unit, text = bracketed[1].lower(), text[: bracketed.start()]
    name = field_name(re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", text) if "." not in text else text)
    stem, _, last = name.rpartition("_")
    if name not in _KNOWN and stem and last in (*UNIT_NAMES, *TIME_UNITS):
        name, unit = stem, last
    if name in _SPECIAL:
        return Column(title, _SPECIAL[name], "utc" if "utc" in title.lower() else unit)
    # NVML counts energy in millijoules and people in joules, so a home-made column must say which.
    if name.startswith("energy") and not unit:
        return Column(title, None)
    if name in IDENTITY_NAMES and (unit or "%" in title):
        return Column(title, "gpu_util" if name == "gpu" and unit in ("", "%", "pct", "percent") else None)
    if name in _KNOWN or values.is_clock_reason(name):
        return Column(title, name, unit)
    # nvidia-smi's own names are matched exactly; only home-made ones by their words.
    return Column(title, None if text.count(".") > 1 else _BY_WORDS.get(_words(name)), unit)


def find(lines: list[str]) -> Header | None:
    for number, line in enumerate(lines[:_LINES_ABOVE_HEADER]):
        # The command that made the log lists the same names.
        if len(line) > 50_000 or "--query-gpu" in line:
            continue
        best, score = None, 0
        for separator in _SEPARATORS:
            columns = [column(title) for title in split(line, separator)]
            known = sum(found.name is not None for found in columns)
            if known > score and any(found.name in METRIC_BY_ALIAS for found in columns):
                best, score = Header(columns, separator, number + 1), known
        # One familiar word may be a title; alone on its line, it must be spelled as nvidia-smi does.
        if best and (score > 1 or (len(best.columns) == 1 and "." in line)):
            return best
    return None
