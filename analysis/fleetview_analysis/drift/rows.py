"""The fleet's drift as it stood at one time, one row for each host and key."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from fleetview_analysis.drift import keys, pending, wording
from fleetview_analysis.drift.consensus import ROLLOUT_WINDOW, Deviation, ValueCounts, departure
from fleetview_analysis.drift.members import (
    ComparedHost,
    KeySeries,
    KeyValue,
    PeerGroup,
    Terms,
    step_at,
    terms_by_host,
)
from fleetview_core.catalog.components import THE_HOST
from fleetview_core.config.baseline import Baseline, Expectation
from fleetview_core.schemas.drift import KINDS, Drift, DriftCoverage, is_drift
from fleetview_core.util.times import DAY, Micros, to_iso

# A host with no peers has only its past to be held against, so its changes are shown unasked for this long.
LONE_HOST_MEMORY = 7 * DAY


def judge(
    members: Sequence[ComparedHost], baseline: Baseline, at: Micros, now: Micros, since: Micros | None = None
) -> list[Drift]:
    """Riskiest first. Values are read at `at` and ages counted to `now`; `since` adds each host's own changes."""
    terms = terms_by_host(baseline, members)
    groups: defaultdict[PeerGroup, list[ComparedHost]] = defaultdict(list)
    for member in members:
        groups[member.group].append(member)
    found = [row for member in members for row in _warnings(member, terms[member.host], at)]
    for group, alike in groups.items():
        for series in sorted({series for member in alike for series in member.steps_by_series}):
            found += _departures(alike, terms, series, at, now)
        if since is not None or len(alike) == 1 or group.model is None:
            found += [row for member in alike for row in _changes(member, terms[member.host], at, now, since)]
    # Of several rows for one host and key, the first is the most specific.
    rows = {(row["host"], row["key"]): row for row in reversed(found)}
    return sorted(rows.values(), key=order)


def coverage(members: Sequence[ComparedHost], hosts: list[str] | None) -> DriftCoverage:
    present = {member.host: member for member in members if member.left is None}
    judged = {host: member.group for host, member in present.items() if member.steps_by_series}
    sizes, asked = Counter(judged.values()), sorted(present if hosts is None else hosts)
    return DriftCoverage(
        judged=[host for host in asked if host in judged],
        alone=[host for host in asked if host in judged and (sizes[judged[host]] == 1 or not judged[host].model)],
        unseen=[host for host in asked if host not in judged],
        pools=sorted({group.pool for group in sizes if group.pool}),
    )


def order(row: Drift) -> tuple[object, ...]:
    risk, *position = keys.rank(row["key"])
    return not is_drift(row), risk, KINDS.index(row["kind"]), position, row["host"]


def _warnings(member: ComparedHost, terms: Terms, at: Micros) -> Iterator[Drift]:
    for key in pending.RULES:
        if (change := pending.find(member, key, at)) and not terms.ignores(key):
            row = _row(
                member, key, Deviation("pending", change.expected, (change.actual,)), change.since, list(change.gpus)
            )
            row.update({"topic": f"{row['topic']}:pending", "summary": change.summary, "fix": change.fix})
            yield row


def _departures(
    alike: list[ComparedHost], terms: dict[str, Terms], series: KeySeries, at: Micros, now: Micros
) -> Iterator[Drift]:
    if _is_uniform(alike, terms, series, at):
        return
    counts, judged = ValueCounts(series.key), []
    for member in alike:
        measure = terms[member.host].measure(series.key)
        # With no model to go by, nobody is known to be like it.
        if (measure is True and member.group.model is None) or not measure:
            continue
        if step := step_at(member.steps_by_series.get(series, []), at):
            judged.append((member, step, measure if isinstance(measure, Expectation) else None))
            if measure is True:
                counts.set(member.host, step, step.moved > now - ROLLOUT_WINDOW)
    consensus = counts.consensus()
    outcomes = [(member, step, held, departure(step, held or consensus)) for member, step, held in judged]
    compared = Counter(held for _, _, held, _ in outcomes)
    agreeing = Counter(held for _, _, held, found in outcomes if not found)
    for member, step, held, found in outcomes:
        if found:
            yield _described(member, series, at, step, found, agreeing[held], compared[held])


def _is_uniform(alike: list[ComparedHost], terms: dict[str, Terms], series: KeySeries, at: Micros) -> bool:
    """Most keys are, and this is the cheap way to tell."""
    timelines = [steps for member in alike if (steps := member.steps_by_series.get(series))]
    shapes = {steps[-1].values if steps[-1].since <= at else None for steps in timelines}
    values = {value for shape in shapes for value, _ in shape or ()}
    measures = {one.measure(series.key) for one in {terms[member.host] for member in alike}}
    admitted = all(one.admits(value) for one in measures if isinstance(one, Expectation) for value in values)
    return None not in shapes and len(values) <= 1 and admitted


def _described(
    member: ComparedHost,
    series: KeySeries,
    at: Micros,
    step: KeyValue,
    found: Deviation,
    agreeing: int = 0,
    compared: int = 0,
) -> Drift:
    settings = member.settings(series, at)
    odd = {component: setting for component, setting in settings.items() if setting.value in found.actual}
    since, first = min((setting.since, component) for component, setting in odd.items())
    # A boot's moment without a driver is not when the host took on this version.
    since = step.since if first == THE_HOST else since
    row = _row(member, series.key, found, since, [one.id for one in odd if one != THE_HOST])
    before = member.settings(series, since - 1).get(first)
    share = "" if len(odd) == len(settings) else f" on {len(odd)} of {len(settings)} GPUs"
    row.update({"previous": before.value if before else None, "agreeing": agreeing, "compared": compared})
    row.update({"summary": wording.summary(series.key, found, share, agreeing, compared)})
    return row


def _changes(member: ComparedHost, terms: Terms, at: Micros, now: Micros, since: Micros | None) -> Iterator[Drift]:
    for series, steps in member.steps_by_series.items():
        about, step = keys.about(series.key), step_at(steps, at)
        if len(steps) < 2 or step is None or terms.ignores(series.key):
            continue
        if since is None:
            is_recent = member.config.imported or step.since > now - LONE_HOST_MEMORY
            if about.toggled or about.upcoming or terms.measure(series.key) is not True or not is_recent:
                continue
        then = step_at(steps, step.since - 1 if since is None else max(since, steps[0].since))
        had = [value for value, _ in then.values] if then else []
        has = [value for value, _ in step.values]
        # Either new values, or some GPUs have joined the others.
        gained, lost = [value for value in has if value not in had], [value for value in had if value not in has]
        if then and (gained or lost):
            found = Deviation("change", ", ".join(lost or had), tuple(gained or has))
            row = _described(member, series, at, step, found)
            row["since"] = to_iso(step.since)
            yield row
        elif then and since is not None:
            yield from _rolled_back(member, series, at, [one for one in steps if then.since < one.since <= at], has)


def _rolled_back(
    member: ComparedHost, series: KeySeries, at: Micros, steps: list[KeyValue], has: list[str]
) -> Iterator[Drift]:
    """It ends as it began, but something else ran in between."""
    passing = [(one.since, value) for one in steps for value, _ in one.values if value not in has]
    if passing:
        values = ", ".join(dict.fromkeys(value for _, value in passing))
        row = _described(member, series, at, steps[-1], Deviation("change", values, tuple(has)))
        row["since"] = to_iso(steps[-1].since)
        row["summary"] = f"{row['label']} went to {values}, and then back to {row['actual']}"
        yield row


def _row(member: ComparedHost, key: str, found: Deviation, since: Micros, gpus: list[str]) -> Drift:
    about = keys.about(key)
    return Drift(
        host=member.host,
        key=key,
        expected=found.expected,
        actual=", ".join(found.actual),
        since=to_iso(since),
        kind=found.kind,
        risk=about.risk,
        label=about.label,
        topic=about.topic,
        previous=None,
        gpus=gpus,
        pool=member.group.pool,
        model=member.group.model,
        imported=member.config.imported,
        agreeing=0,
        compared=0,
        summary="",
        fix=wording.fix(key, found),
    )
