"""Instants and durations. Inside fleetview both are whole microseconds; instants count from the Unix epoch."""

import re
import time
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from datetime import time as time_of_day

from fleetview_core.util.errors import FleetviewError

Micros = int

SECOND: Micros = 1_000_000
MINUTE: Micros = 60 * SECOND
HOUR: Micros = 60 * MINUTE
DAY: Micros = 24 * HOUR
FOREVER: Micros = 2**62

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"ms": 1000, "s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d(:\d\d)?")
_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d+)?)\s*(ms|[smhdw])\s*")


def now() -> Micros:
    return time.time_ns() // 1000


def from_datetime(moment: datetime, zone: tzinfo | None = None) -> Micros:
    """A naive time is read in `zone`, or else in this machine's zone."""
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=zone) if zone else moment.astimezone()
    return (moment - _EPOCH) // timedelta(microseconds=1)


def to_datetime(at: Micros) -> datetime:
    return _EPOCH + timedelta(microseconds=at)


def to_iso(at: Micros) -> str:
    return to_datetime(at).isoformat(timespec="microseconds").replace("+00:00", "Z")


def from_iso(text: str) -> Micros:
    return from_datetime(datetime.fromisoformat(text))


def parse_duration(text: str) -> Micros:
    """`90s`, `2h`, `1h30m`, or a bare number of seconds."""
    spelled = text.strip().lower()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", spelled):
        spelled += "s"
    if not spelled or _DURATION_PART.sub("", spelled):
        raise FleetviewError(f"{text!r} is not a duration. Write it like 30s, 15m, 2h or 7d.")
    return round(sum(float(amount) * _UNITS[unit] for amount, unit in _DURATION_PART.findall(spelled)))


def parse_length(text: str) -> Micros:
    """A duration that a person gives: `5` could be minutes or hours, so it needs its unit."""
    if re.fullmatch(r"[\d.\s]+", text):
        raise FleetviewError(f"{text!r} needs a unit. Write it like 30s, 15m, 2h or 7d.")
    return parse_duration(text)


def parse_moment(text: str, current: Micros, zone: tzinfo | None = None) -> Micros:
    """`2h` (ago), `03:12` (the latest such time of day), `now`, or an ISO time."""
    spelled = text.strip()
    try:
        if spelled == "now":
            return current
        if _TIME_OF_DAY.fullmatch(spelled):
            today = to_datetime(current).astimezone(zone).date()
            clock = time_of_day.fromisoformat(spelled.zfill(5 if len(spelled) < 6 else 8))
            at = from_datetime(datetime.combine(today, clock), zone)
            return at if at <= current else from_datetime(datetime.combine(today - timedelta(days=1), clock), zone)
        if re.match(r"\d{4}-?\d\d-?\d\d", spelled):
            return from_datetime(datetime.fromisoformat(spelled), zone)
        if not spelled.isdigit():
            return max(0, current - parse_duration(spelled))
    except (ValueError, OverflowError, FleetviewError):
        pass
    raise FleetviewError(f"{text!r} is not a time. Write it like 2h, 7d, 03:12 or 2026-03-01T03:12:00Z.")


def parse_end(text: str, start: Micros, current: Micros, zone: tzinfo | None = None) -> Micros:
    """A period's end. At 03:15, one from 03:00 until 03:20 ends today, and not yesterday."""
    end = parse_moment(text, current, zone)
    return parse_moment(text, start + DAY, zone) if end < start and _TIME_OF_DAY.fullmatch(text.strip()) else end


def parse_zone(text: str) -> tzinfo:
    """`UTC`, `+02:00` or `Europe/Berlin`."""
    from zoneinfo import ZoneInfo

    if text.upper() in ("UTC", "GMT", "Z"):
        return UTC
    try:
        if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])(\d{1,2}):?(\d\d)?", text):
            size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
            return timezone(-size if offset[1] == "-" else size)
        return ZoneInfo(text)
    except (KeyError, ValueError, OSError):
        raise FleetviewError(f"{text!r} is not a time zone. Write it like UTC, +02:00 or Europe/Berlin.") from None


def format_duration(length: Micros) -> str:
    """The largest unit or two: `45s`, `14m`, `3h12m`, `9d`."""
    length = max(0, length)
    if length < MINUTE:
        return f"{length // SECOND}s"
    if length < HOUR:
        return f"{length // MINUTE}m"
    if length < 2 * DAY:
        minutes = length % HOUR // MINUTE
        return f"{length // HOUR}h{minutes:02}m" if minutes else f"{length // HOUR}h"
    return f"{length // DAY}d"


def spelled_duration(length: Micros) -> str:
    """For a sentence: `45 seconds`, `20 minutes`, `3 hours`."""
    for name, unit, least in (("day", DAY, 2), ("hour", HOUR, 2), ("minute", MINUTE, 1.5)):
        if length >= least * unit:
            return f"{round(length / unit)} {name}s"
    seconds = max(1, round(length / SECOND))
    return f"{seconds} second{'s' * (seconds > 1)}"


def format_local(at: Micros, current: Micros) -> str:
    """This machine's time, with the date unless it is today."""
    moment, today = to_datetime(at).astimezone(), to_datetime(current).astimezone().date()
    return moment.strftime("%H:%M:%S" if moment.date() == today else "%Y-%m-%d %H:%M:%S")
