"""Gives saved kernel messages their instants, and drops those that an overlapping log already holds."""

from collections import defaultdict, deque
from datetime import datetime
from itertools import pairwise

from fleetview_core.parsers.kernel.lines import Logged, Section
from fleetview_core.parsers.kernel.stamps import NO_YEAR
from fleetview_core.parsers.recording import Recording
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import DAY, HOUR, MINUTE, SECOND, Micros

_JITTER, _QUARTER, _WIDEST_ZONE = 2 * SECOND, 15 * MINUTE, 14 * HOUR


def date_and_merge(sections: list[Section], recording: Recording, ended: Micros) -> list[Logged]:
    """`ended` is when the logs were collected. Each message comes back once, oldest first."""
    merged: list[Logged] = []
    # Logs with real times go first, so that those with only uptimes can be dated by them.
    for section in sorted(sections, key=_imprecision):
        _date_by_wall_clock(section, recording, ended)
        duplicates = _duplicates(section.logged, merged)
        fresh = [entry for entry in section.logged if id(entry) not in duplicates]
        if any(entry.stamp.wall is None for entry in fresh):
            _date_by_uptime(section, duplicates, recording, ended)
        merged += fresh
    for section in sections:
        for host in {entry.stamp.host for entry in section.logged}:
            _keep_order([one for one in section.logged if one.stamp.host == host and one.stamp.wall], recording)
    return sorted(merged, key=lambda entry: entry.at)


def _keep_order(entries: list[Logged], recording: Recording) -> None:
    """Where the clock steps back, the lines before the step were stamped by a wrong one, and are moved back too."""
    steps = [later.at - earlier.at for earlier, later in pairwise(entries)]
    backwards = sum(step < -_JITTER for step in steps)
    # As `journalctl -r` prints it.
    if not backwards or (backwards > 1 and backwards > sum(step > _JITTER for step in steps)):
        return
    shift, seen = 0, set()
    for later, entry in pairwise(reversed(entries)):
        seen.add((later.stamp.wall, later.message.text))
        ahead = entry.at - later.at
        # A line that comes again was pasted twice.
        if ahead <= _JITTER or (entry.stamp.wall, entry.message.text) in seen:
            shift = 0
            continue
        if ahead > shift:
            uptimes = entry.stamp.uptime, later.stamp.uptime
            is_one_boot = uptimes[0] is not None and uptimes[1] is not None and 0 <= uptimes[1] - uptimes[0] < DAY
            # Without such proof, a longer step is two logs that were joined in the wrong order.
            if ahead > _WIDEST_ZONE and not is_one_boot:
                shift = 0
                continue
            # Most often it is a hardware clock in local time, and zones are whole quarters of an hour apart.
            shift = ahead + 1 if ahead < 10 * MINUTE else (ahead // _QUARTER + 1) * _QUARTER
            recording.note(f"Its clock steps back at line {later.line_number}; earlier lines were moved back to fit.")
        entry.at -= shift


def _imprecision(section: Section) -> int:
    wall = section.logged[0].stamp.wall if section.logged else None
    return 3 if wall is None else 2 if wall.year == NO_YEAR else 1 if wall.tzinfo is None else 0


def _date_by_wall_clock(section: Section, recording: Recording, ended: Micros) -> None:
    """Without a year, the log is taken to end in the latest year that keeps it in the past."""
    given = recording.hints.year
    walls = [(entry, entry.stamp.wall) for entry in section.logged if entry.stamp.wall]
    yearless = [wall for _, wall in walls if wall.year == NO_YEAR]
    year = 0
    if yearless:
        last = section.last_stamp.wall
        sequence = [*yearless, last] if last and last.year == NO_YEAR else yearless
        new_years = sum(_is_new_year(*pair) for pair in zip(sequence, sequence[1:], strict=False))  # noqa: RUF007
        end = times.to_datetime(ended + DAY)
        year = given or end.year - ((sequence[-1].month, sequence[-1].day) > (end.month, end.day)) - new_years
        if not given:
            recording.note(f"Its dates have no year; taken to start in {year}. See --year.")
    previous = None
    for entry, wall in walls:
        if wall.year == NO_YEAR:
            year += bool(previous and _is_new_year(previous, wall))
            if not 1970 <= year < 2200:
                raise FleetviewError(
                    f"line {entry.line_number} would be in the year {year}. Sort its lines by time, or check --year."
                )
            previous = wall
            wall = wall.replace(year=year, day=1) + (wall - wall.replace(day=1))
        entry.at = recording.instant(wall)


def _is_new_year(earlier: datetime, later: datetime) -> bool:
    return earlier.month - later.month > 5


def _date_by_uptime(section: Section, duplicates: dict[int, Logged], recording: Recording, ended: Micros) -> None:
    undated = [entry for entry in section.logged if entry.stamp.wall is None]
    # Where the uptime falls back the host has rebooted; each boot is laid after the one before.
    elapsed, offset, previous = [], 0, 0
    for uptime in [*(entry.stamp.uptime for entry in undated), section.last_stamp.uptime]:
        if uptime is not None:
            offset += previous + SECOND if uptime < previous - MINUTE else 0
            previous = uptime
        elapsed.append(offset + previous)
    boot_times = [
        duplicates[id(entry)].at - since
        for entry, since in zip(undated, elapsed, strict=False)
        if id(entry) in duplicates
    ]
    if not any(entry.stamp.uptime is not None for entry in undated):
        boot = (ended if recording.hints.start is None else recording.hints.start) - elapsed[-1]
        if recording.hints.start is None:
            recording.note("Some lines have no time; dated by when the log was saved. See --start.")
        # A microsecond apart, to keep their order.
        elapsed = [elapsed[-1] + position - len(undated) for position in range(len(elapsed))]
    elif recording.hints.boot_time is not None:
        boot = recording.hints.boot_time
    elif boot_times:
        boot = max(boot_times[-3:])
    else:
        boot = ended - elapsed[-1]
        recording.note("Its times count from boot; its last line is dated by when it was saved. See --boot-time.")
    for entry, since in zip(undated, elapsed, strict=False):
        entry.at = boot + since


def _duplicates(entries: list[Logged], earlier: list[Logged]) -> dict[int, Logged]:
    """Pairs each entry with at most one from other logs that is the same line."""
    duplicates: dict[int, Logged] = {}
    taken: set[int] = set()
    # Exact uptimes are paired first. Then the wall clock, which logs read a moment apart and in different zones.
    for rule in ("uptime", "wall", "text"):
        waiting: defaultdict[object, deque[Logged]] = defaultdict(deque)
        for other in reversed(earlier):
            if id(other) not in taken:
                waiting[other.message.text, other.stamp.uptime if rule == "uptime" else None].append(other)
        for entry in reversed(entries):
            queue = waiting.get((entry.message.text, entry.stamp.uptime if rule == "uptime" else None))
            if not queue or id(entry) in duplicates:
                continue
            for position in range(min(len(queue), 50)):
                if _same_line(rule, entry, queue[position]):
                    duplicates[id(entry)] = queue[position]
                    taken.add(id(queue[position]))
                    del queue[position]
                    break
    return duplicates


def _same_line(rule: str, entry: Logged, other: Logged) -> bool:
    if entry.stamp.uptime is not None and other.stamp.uptime is not None:
        return entry.stamp.uptime == other.stamp.uptime
    if entry.stamp.wall and other.stamp.wall:
        apart = abs(entry.at - other.at)
        if (entry.stamp.wall.tzinfo is None) != (other.stamp.wall.tzinfo is None) and apart < 15 * HOUR:
            apart = min(apart % (15 * MINUTE), -apart % (15 * MINUTE))
        return rule != "uptime" and apart <= (2 * SECOND if rule == "wall" else MINUTE)
    return rule == "text"
