"""Remembers what the collector has refused to store, for `status`. The sender's own log may never be read."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from fleetview_core.util import hostlists, times
from fleetview_core.util.text import printable
from fleetview_core.util.times import Micros

SHOWN_FOR = times.HOUR
MOST_REASONS, MOST_SHOWN, MOST_SENDERS = 50, 5, 1000


@dataclass
class _Refusal:
    latest: Micros = 0
    senders: set[str] = field(default_factory=set)


class Refusals:
    """The event loop notes them, and any thread may read."""

    def __init__(self) -> None:
        # Oldest first.
        self._by_reason: dict[str, _Refusal] = {}

    def note(self, reason: str, senders: Iterable[str], now: Micros) -> None:
        known = self._by_reason.pop(reason, None)
        refusal = known if known and now - known.latest < SHOWN_FOR else _Refusal()
        refusal.latest, new = now, set(senders) - refusal.senders
        if new and len(refusal.senders) < MOST_SENDERS:
            refusal.senders = refusal.senders | new
        self._by_reason[reason] = refusal
        if len(self._by_reason) > MOST_REASONS:
            del self._by_reason[next(iter(self._by_reason))]

    def lines(self, now: Micros) -> list[str]:
        recent = [pair for pair in list(self._by_reason.items()) if 0 <= now - pair[1].latest < SHOWN_FOR]
        recent.sort(key=lambda pair: (-len(pair[1].senders), pair[0]))
        lines = [
            printable(
                f"Refused data from {hostlists.abridged(one.senders, 80)}, last "
                f"{times.format_duration(now - one.latest)} ago: {reason[:200].rstrip('.')}"
            )
            for reason, one in recent[:MOST_SHOWN]
        ]
        return lines + [f"Refused data for {len(recent) - MOST_SHOWN} more reasons"] * (len(recent) > MOST_SHOWN)
