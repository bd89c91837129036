"""Finds the stretches of time for which a condition held."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fleetview_analysis.model.faults import Fault
from fleetview_analysis.model.history import History, Origin, StateRun
from fleetview_core.catalog.causes import Cause, Confidence
from fleetview_core.util.times import HOUR, Micros

# True where the condition holds, False where it does not, None where the readings do not say.
Test = Callable[[StateRun], bool | None]

# A signal that a component has gone this long without (ECC was switched off, say) no longer holds an incident open.
LAPSE = HOUR


@dataclass
class ActivePeriod:
    bad: list[StateRun]
    closed: Micros | None = None
    # False for a recording too short to show whether the condition lasted.
    sustained: bool = True

    @property
    def opened(self) -> Micros:
        return self.bad[0].first

    @property
    def confidence(self) -> Confidence:
        """For a state that may be passing."""
        return Confidence.CONFIRMED if self.sustained else Confidence.LIKELY

    def signal(self, key: str) -> int:
        """Its latest bad value."""
        return self.bad[-1].signals.get(key, 0)

    def fault(self, cause: Cause, summary: str, *evidence: str, **details: Any) -> Fault:
        """Of the component whose state runs these are. `details` are fields of `Fault`."""
        last = self.bad[-1]
        return Fault(
            cause, last.component, self.opened, self.closed, summary, list(evidence), affects=last.serves, **details
        )


def find(
    history: History,
    spans: list[StateRun],
    test: Test,
    *,
    lasting: Micros = 0,
    calm: Micros = 0,
    lapses: bool = True,
    settles: Callable[[StateRun], bool] | None = None,
) -> Iterator[ActivePeriod]:
    """A stretch counts once it has held for `lasting`, or a span `settles` it. It ends once gone for `calm`."""
    if not any(map(test, spans)):
        return
    for stretch in _candidates(history, spans, test, calm, lapses):
        held = sum(span.last - span.first + span.interval for span in stretch.bad)
        repeated = stretch.bad[-1].last > stretch.opened
        if not lasting or (repeated and held >= lasting) or (settles and any(map(settles, stretch.bad))):
            yield stretch
        elif history.origin == Origin.RECORDING and all(test(span) is not False for span in spans):
            stretch.sustained = False
            yield stretch
        elif stretch.closed is None:
            history.look_again()


def flag(key: str) -> Test:
    """The condition that a signal is not zero."""
    return lambda span: bool(span.signals[key]) if key in span.signals else None


def _candidates(
    history: History, spans: list[StateRun], test: Test, calm: Micros, lapses: bool
) -> Iterator[ActivePeriod]:
    bad: list[StateRun] = []
    good_since: Micros | None = None
    unsaid_since: Micros | None = None
    for span in spans:
        holds = test(span)
        if holds:
            bad.append(span)
            good_since = unsaid_since = None
        elif bad and holds is False:
            good_since = span.first if good_since is None else good_since
            if span.last - good_since + span.interval >= calm:
                yield ActivePeriod(bad, good_since)
                bad, good_since = [], None
        elif bad and lapses and span.answered:
            unsaid_since = span.first if unsaid_since is None else unsaid_since
            if span.last - unsaid_since >= LAPSE:
                yield ActivePeriod(bad, good_since or unsaid_since)
                bad, good_since = [], None
    if bad:
        if good_since is not None:
            history.look_again()
        elif unsaid_since is not None:
            history.look_again(unsaid_since + LAPSE)
        yield ActivePeriod(bad)
