"""The JSON of `drift` and `diff`, and drift rows gathered into the lines that a person reads."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NotRequired, TypedDict

Risk = Literal["high", "medium", "low"]
Kind = Literal["pending", "baseline", "peers", "split", "rollout", "change"]

# Both in the order in which they are listed.
RISKS: tuple[Risk, ...] = ("high", "medium", "low")
KINDS: tuple[Kind, ...] = ("pending", "baseline", "peers", "split", "rollout", "change")


class Drift(TypedDict):
    host: str
    key: str
    # None in a split, where no value is the right one.
    expected: str | None
    actual: str
    # When the host took on the actual value, or was first seen with it.
    since: str
    kind: Kind
    risk: Risk
    label: str
    # Keys that change together share one.
    topic: str
    # What the host had before.
    previous: str | None
    # The GPUs that differ; empty for a key of the host.
    gpus: list[str]
    pool: str | None
    model: str | None
    imported: bool
    # Of `compared` peers, `agreeing` have the expected value. Both are 0 where the host is its own measure.
    agreeing: int
    compared: int
    summary: str
    fix: str
    # Given in an answer from an archive.
    site: NotRequired[str]


class Difference(TypedDict):
    key: str
    label: str
    risk: Risk
    # The first host's value, or the earlier one; then the other. None where it is not reported.
    a: str | None
    b: str | None
    # When the later of the two values was taken on.
    since: str | None


class DriftCoverage(TypedDict):
    """Which of the hosts asked about have been looked at."""

    judged: list[str]
    # Those of them that have no peer.
    alone: list[str]
    # Not known, long gone, or with no configuration.
    unseen: list[str]
    pools: list[str]


@dataclass(frozen=True)
class DriftGroup:
    """One difference that peers share, or one rollout."""

    # The row that gives the group its kind, risk, summary and fix.
    lead: Drift
    hosts: list[str]
    # The hosts by their actual value. Only a split or a rollout has several.
    sides: dict[str, list[str]]
    # The labels of the keys that differ along with the lead's.
    also: list[str]
    since: str


def is_drift(row: Drift) -> bool:
    """A change from the host's own past is worth showing, but is no fault."""
    return row["kind"] != "change"


def lines(rows: Iterable[Drift]) -> list[DriftGroup]:
    """Takes rows in the order that `drift` gives them, and keeps it."""
    by_cause = defaultdict(list)
    for row in rows:
        by_cause[row["host"], row["topic"], row["kind"] if row["kind"] in ("rollout", "change") else ""].append(row)
    alike = defaultdict(list)
    for found in by_cause.values():
        lead = found[0]
        value = "" if lead["kind"] in ("split", "rollout") else lead["summary"]
        group = lead.get("site"), lead["pool"], lead["model"]
        alike[group, lead["kind"], lead["key"], lead["expected"], value].append(found)
    return [_line(hosts) for hosts in alike.values()]


def _line(hosts: list[list[Drift]]) -> DriftGroup:
    leads, sides = [found[0] for found in hosts], defaultdict(list)
    for lead in leads:
        sides[lead["actual"]].append(lead["host"])
    also = dict.fromkeys(row["label"] for found in hosts for row in found[1:])
    return DriftGroup(
        leads[0], [lead["host"] for lead in leads], dict(sides), list(also), min(r["since"] for r in leads)
    )
