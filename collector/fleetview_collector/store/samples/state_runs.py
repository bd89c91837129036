"""Keeps each kind's state runs equal to `history.state_runs_of` over all readings, in whatever order those arrive.

That function must work without a database, and is far too slow for a fleet. Both take their signals from the
catalogue, and a randomised test holds them equal.

Nearly every reading of a GPU only makes its run longer, and is marked so when it is stored. It costs nothing here: a
stored run is open-ended, and lasts until the last such reading before the next run. `store_ends` writes those ends down
now and then. A reading that is marked as a start becomes a run as it is. Only around unmarked readings, which came late
or are of another kind of component, are the runs derived again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model import periods
from fleetview_analysis.model.history import Origin, StateRun
from fleetview_analysis.model.periods import Period
from fleetview_collector.store.db import feed, schema
from fleetview_collector.store.db.database import Database, among, horizons_of, scalar, transaction
from fleetview_collector.store.samples import sealed
from fleetview_collector.store.samples.sealed import SHARD_KEYS
from fleetview_core.catalog.components import GPU, ComponentKind, gpu_or_host, other_kinds
from fleetview_core.catalog.metrics import METRICS, Use, keys_for
from fleetview_core.catalog.nvml_codes import POWER_SAVING_STATE
from fleetview_core.model.facts import longest_gap_sql
from fleetview_core.util.times import FOREVER, Micros

# By device key: its host, and its id as stored.
Names = Mapping[int, tuple[str, str]]
# By host and origin.
RunsByHost = defaultdict[tuple[str, Origin], list[StateRun]]

# Its name as a consumer of the change feed.
CONSUMER = "spans"
# The position up to which the stored runs have their ends.
ENDS = "span_ends"

_GAP = longest_gap_sql("step")
_PCIE_WIDTH = f"""CASE WHEN performance_state >= {POWER_SAVING_STATE} AND pcie_width < coalesce(pcie_max_width, 16)
    THEN NULL ELSE pcie_width END"""
_UPDATED = f"(SELECT value::BIGINT FROM meta WHERE key = '{CONSUMER}_upto')"


class _Runs:
    """The state runs of one kind. A host's own are with its GPUs'."""

    def __init__(self, kind: ComponentKind) -> None:
        is_gpu = kind == GPU
        metrics = METRICS if is_gpu else kind.metrics
        self._kind, self._table = kind, schema.run_table(kind)
        self._unsealed = "(FROM {} UNION ALL BY NAME FROM {})".format(*schema.reading_tables(kind))
        # Temporary tables: the periods to derive again, the runs in them, and the runs that replace those.
        self._dirty, self._old, self.rebuilt = (f"{name}_{self._table}" for name in ("dirty", "old", "rebuilt"))
        self._key_columns = ("gpu_key",) if is_gpu else ("host", "id")
        self._key = ", ".join(self._key_columns)
        # The counter that shows a reset, and the columns for its value at each end of a run.
        self._count = next(iter(keys_for(Use.SHOWS_RESET, metrics)), "NULL::BIGINT")
        self._first, self._last = ("first_energy", "last_energy") if is_gpu else ("first_count", "last_count")
        self._signals, self._at_first = keys_for(Use.SIGNAL, metrics), keys_for(Use.EVIDENCE, metrics)
        self._high_water = keys_for(Use.HIGH_WATER, metrics)
        derived = {one.key: f"{one.key} & {one.signal_bits}" for one in metrics if one.signal_bits}
        derived |= {"pcie_width": _PCIE_WIDTH} if is_gpu else {}
        # What is equal throughout a run, and how a reading gives it.
        same = ("step", "imported", *(() if is_gpu else ("serves",)), *self._signals)
        self._same, self._of_reading = ", ".join(same), ", ".join(f"{derived.get(key, key)} AS {key}" for key in same)

    def as_runs(self, readings: str) -> str:
        """SQL for each reading as a run of its own."""
        return f"""SELECT {self._key}, ts AS since, ts AS until, {self._count} AS {self._first},
            {self._count} AS {self._last}, {", ".join((self._of_reading, *self._at_first))} FROM {readings}"""

    def arrived(self, after: Micros, upto: Micros) -> str:
        return f"(FROM {self._unsealed} WHERE arrived > {after:d} AND arrived <= {upto:d})"

    def derive(self, cursor: Cursor, readings: str, runs: str = "") -> tuple[list[int], list[str]]:
        """Derives `runs`, by default the stored ones, again around these readings, and to a neighbour on either side.

        Returns a device key for each host with a new run, and the SQL that stores the runs, if there are any.
        """
        key, table, gap = self._key, self._table, longest_gap_sql("max(step)")
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {self._dirty} AS
            SELECT {key}, min(ts) - {gap} - 1 AS low, max(ts) + {gap} + 1 AS high FROM {readings} GROUP BY ALL"""
        )
        low, high = cursor.execute(f"SELECT min(low), max(high) FROM {self._dirty}").fetchall()[0]
        if low is None:
            return [], []
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {self._old} AS FROM {runs or table} JOIN {self._dirty} USING ({key})
            WHERE until >= low AND since <= high AND until >= {low:d}"""
        )
        shards = f"SELECT list(DISTINCT gpu_key // {SHARD_KEYS} * {SHARD_KEYS}) FROM {self._dirty}"
        keys = scalar(cursor, shards) if self._kind == GPU else None
        with sealed.between(cursor, low, high, keys, self._kind) as source:
            cursor.execute(self._rebuilding(f"(FROM {source} WHERE ts BETWEEN {low:d} AND {high:d})"))
        started = scalar(
            cursor,
            f"""SELECT list(gpu_key) FROM device SEMI JOIN (
                FROM {self.rebuilt} ANTI JOIN {self._old} USING ({key}, since)
            ) USING ({self._key_columns[0]})""",
        )
        same_run = " AND ".join(f"run.{column} = old.{column}" for column in (*self._key_columns, "since"))
        stale = f"DELETE FROM {table} run USING {self._old} old WHERE {same_run}"
        return started or [], [stale, f"INSERT INTO {table} BY NAME FROM {self.rebuilt}"]

    def _rebuilding(self, readings: str) -> str:
        """Each reading as a run of its own, plus the parts of old runs that stick out; then equal neighbours join."""
        key, first, last = self._key, self._first, self._last
        rest = ", ".join((self._same, *self._at_first))
        return f"""CREATE OR REPLACE TEMP TABLE {self.rebuilt} AS
            WITH single AS MATERIALIZED (
                {self.as_runs(f"{readings} JOIN {self._dirty} USING ({key}) WHERE ts BETWEEN low AND high")}
            ), old AS (
                FROM {self._old} JOIN (
                    SELECT {key}, min(since) AS first_read, max(since) AS last_read FROM single GROUP BY ALL
                ) USING ({key})
            ), piece AS NOT MATERIALIZED (
                FROM single
                UNION ALL SELECT {key}, since, first_read, {first}, NULL, {rest} FROM old WHERE since < low
                UNION ALL SELECT {key}, last_read + 1, until, NULL, {last}, {rest} FROM old WHERE until > high
            ), marked AS (
                -- Sorting is the cost, so the signals go through it as one hash.
                SELECT {key}, since, lag(until) OVER by_time AS until, lag({last}) OVER by_time AS {last},
                    lag(alike) OVER by_time IS DISTINCT FROM alike OR since - lag(until) OVER by_time > gap
                        OR {first} < lag({last}) OVER by_time AS starts
                FROM (
                    SELECT {key}, since, until, {first}, {last}, hash({self._same}) AS alike, {_GAP} AS gap FROM piece
                    UNION ALL SELECT {key}, {FOREVER}, NULL, NULL, NULL, NULL, NULL FROM {self._dirty}
                ) WINDOW by_time AS (PARTITION BY {key} ORDER BY since)
            ), run AS (
                -- Each start knows the end of the run before it, and the row at the end of time that of the last run.
                SELECT {key}, since, lead(until) OVER by_time AS until, lead({last}) OVER by_time AS {last}
                FROM marked WHERE starts WINDOW by_time AS (PARTITION BY {key} ORDER BY since)
            )
            SELECT {key}, since, run.until, {first}, run.{last}, {rest}
            FROM piece JOIN run USING ({key}, since) WHERE run.until IS NOT NULL"""

    def load(self, cursor: Cursor, horizons: dict[Any, Micros], names: Names, found: RunsByHost) -> None:
        """`horizons` are by the first column of the key."""
        joined, parameters = horizons_of(self._key_columns[0], horizons)
        runs = of_devices(cursor, horizons) if self._kind == GPU else self._table
        cursor.execute(
            f"""SELECT {"gpu_key, NULL, NULL" if self._kind == GPU else "host, id, serves"},
                since, until, step, imported, {self._first} < lag({self._last}) OVER by_time,
                [{", ".join(f"max({key}) OVER by_time" for key in self._high_water)}], [{", ".join(self._at_first)}],
                {", ".join(self._signals)}
            FROM {runs} JOIN {joined} USING ({self._key_columns[0]})
            WINDOW by_time AS (PARTITION BY {self._key}, imported ORDER BY since)
            QUALIFY imported OR coalesce(lead(since) OVER by_time >= horizon, true) ORDER BY since, {self._key}""",
            parameters,
        )
        seen = set()
        for key, name, serves, since, until, step, imported, restarted, best, at_first, *values in cursor.fetchall():
            host, name = names[key] if self._kind == GPU else (key, name)
            component = gpu_or_host(name) if self._kind == GPU else self._kind(name)
            run = StateRun(component, since, until, step, _named(self._signals, values), bool(restarted))
            run.at_first, run.serves = _named(self._at_first, at_first), tuple(serves or ())
            if (key, name, imported) not in seen:
                seen.add((key, name, imported))
                run.best_before = _named(self._high_water, best)
            found[host, Origin.RECORDING if imported else Origin.LIVE].append(run)


_runs_of = cache(_Runs)


def _named(keys: tuple[str, ...], values: list[int | None]) -> dict[str, int]:
    return {key: value for key, value in zip(keys, values, strict=True) if value is not None}


def update(database: Database, cursor: Cursor, upto: Micros) -> tuple[list[int], list[Period]]:
    """Takes in the readings that arrived by `upto`.

    Returns device keys of the hosts that have a new run, and times at which live hosts are now known to have reported.
    """
    after = feed.offset(cursor, CONSUMER)
    if upto <= after:
        return [], []
    with transaction(cursor):
        started, reported, statements = _of_gpus(cursor, after, upto)
        for runs in map(_runs_of, other_kinds()):
            keys, replacing = runs.derive(cursor, runs.arrived(after, upto))
            started, statements = started + keys, statements + replacing

    def store() -> None:
        for statement in statements:
            cursor.execute(statement)
        feed.set_offset(cursor, CONSUMER, upto)

    database.write_prepared(cursor, store)
    return started, periods.union(reported)


def _of_gpus(cursor: Cursor, after: Micros, upto: Micros) -> tuple[list[int], list[Period], list[str]]:
    """What `update` returns, and the SQL that stores the runs."""
    runs = _runs_of(GPU)
    # A later commit may have replaced one of these readings.
    new = f"(FROM {schema.UNSEALED} WHERE arrived > {after:d} AND (arrived <= {upto:d} OR replaces))"
    # Periods that begin within one step overlap, so each group is one period.
    groups = cursor.execute(
        f"""SELECT min(follows), max(ts) + step, imported, bool_or(follows = ts) FROM {new}
        GROUP BY step, imported, follows // step"""
    ).fetchall()
    reported = [(since, until) for since, until, imported, _ in groups if since is not None and not imported]
    started, statements, known = list[int](), list[str](), "span"
    if starts := [since for since, _, _, has_start in groups if has_start]:
        # A derivation may have read past its position, and so have made the run already.
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE new_span AS FROM ({runs.as_runs(f"{new} WHERE follows = ts")}) new
            ANTI JOIN (SELECT gpu_key, since, until FROM span WHERE until >= {min(starts):d}) old
            ON old.gpu_key = new.gpu_key AND new.since BETWEEN old.since AND old.until"""
        )
        started = scalar(cursor, "SELECT list(DISTINCT gpu_key) FROM new_span") or []
        statements, known = ["INSERT INTO span BY NAME FROM new_span"], "(FROM span UNION ALL BY NAME FROM new_span)"
    if any(since is None for since, *_ in groups):
        # Marked readings that follow an unmarked one have no run to go on with yet, so they are derived with it.
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE unmarked AS
            SELECT gpu_key, max(step) AS step, max(ts) FILTER (follows IS NULL) AS late,
                late >= min(follows) AS is_followed,
                if(is_followed, [min(ts), max(ts)], [min(ts) FILTER (follows IS NULL), late]) AS edges
            FROM {new} GROUP BY gpu_key HAVING late IS NOT NULL"""
        )
        ends_upto = f"if(gpu_key IN (SELECT gpu_key FROM unmarked WHERE is_followed), {after:d}, {upto:d})"
        ended = _with_ends(cursor, known, "gpu_key IN (SELECT gpu_key FROM unmarked)", ends_upto)
        keys, replacing = runs.derive(cursor, "(SELECT gpu_key, step, unnest(edges) AS ts FROM unmarked)", ended)
        started, statements = started + keys, statements + replacing
        reported += times_with_readings(cursor, runs.rebuilt)
    return started, reported, statements


def of_devices(cursor: Cursor, keys: Iterable[int] | None = None) -> str:
    """SQL for the rows of `span` of these devices, or of all, each with its end as of the last update."""
    return _with_ends(cursor, "span", "true" if keys is None else among("gpu_key", keys), _UPDATED)


def _with_ends(cursor: Cursor, runs: str, chosen: str, upto: str) -> str:
    ends = _ends(f"(FROM {runs} WHERE {chosen})", chosen, feed.offset(cursor, ENDS), upto)
    return f"""(SELECT run.* REPLACE (
            coalesce(ends.until, run.until) AS until,
            if(ends.until IS NULL, run.last_energy, ends.last_energy) AS last_energy
        ) FROM (FROM {runs} WHERE {chosen}) run LEFT JOIN ({ends}) ends USING (gpu_key, since))"""


def _ends(runs: str, chosen: str, after: Micros, upto: str) -> str:
    """SQL for the runs that the readings which arrived in this period have made longer."""
    return f"""SELECT new.gpu_key, since, max(ts) AS until, arg_max_null(energy, ts) AS last_energy FROM (
            SELECT gpu_key, ts, energy FROM {schema.UNSEALED}
            WHERE arrived > {after:d} AND arrived <= {upto} AND follows < ts AND {chosen}
        ) new ASOF JOIN {runs} run ON new.gpu_key = run.gpu_key AND ts >= since WHERE ts > until GROUP BY ALL"""


def store_ends(database: Database, cursor: Cursor) -> None:
    """Changes no answer. It keeps reading the runs cheap, and must come before the readings are sealed."""
    with transaction(cursor):
        after, upto = feed.offset(cursor, ENDS), feed.offset(cursor, CONSUMER)
        if upto <= after:
            return
        earliest = f"SELECT min(coalesce(follows, ts - {_GAP})) FROM {schema.UNSEALED} WHERE arrived > {after:d}"
        low = scalar(cursor, earliest) or FOREVER
        recent = f"(SELECT gpu_key, since, until FROM span WHERE until >= {low:d})"
        cursor.execute(f"CREATE OR REPLACE TEMP TABLE span_end AS {_ends(recent, 'true', after, str(upto))}")

    def store() -> None:
        # A run that an update has meanwhile split has its ends from that.
        cursor.execute(
            f"""UPDATE span SET until = ends.until, last_energy = ends.last_energy FROM (
                FROM span_end ANTI JOIN {recent} next
                ON next.gpu_key = span_end.gpu_key AND next.since > span_end.since AND next.since <= span_end.until
            ) ends WHERE span.gpu_key = ends.gpu_key AND span.since = ends.since AND span.until < ends.until
                AND span.until >= {low:d}"""
        )
        feed.set_offset(cursor, ENDS, upto)

    database.write_prepared(cursor, store)


def unmark(cursor: Cursor, everything: bool) -> None:
    """For a rebuild, after which a marked reading's run may be lost. The next update derives those runs again."""
    position = 0 if everything else feed.offset(cursor, ENDS)
    for table in schema.reading_tables(GPU):
        cursor.execute(f"UPDATE {table} SET follows = NULL WHERE arrived > {position:d} AND follows IS NOT NULL")
    for consumer in (CONSUMER, ENDS):
        feed.set_offset(cursor, consumer, position)


def add_sealed(cursor: Cursor, path: Path, kind: ComponentKind = GPU) -> None:
    """For a rebuild: takes in a listed file's readings, which have no time of arrival."""
    for statement in _runs_of(kind).derive(cursor, sealed.parquet([path]))[1]:
        cursor.execute(statement)


def by_host(cursor: Cursor, horizons: dict[int, Micros], names: Names) -> RunsByHost:
    """By device key: the runs from its horizon on, with the last one before, and all imported ones."""
    found: RunsByHost = defaultdict(list)
    _runs_of(GPU).load(cursor, horizons, names, found)
    return found


def others_by_host(cursor: Cursor, horizons: dict[str, Micros]) -> RunsByHost:
    """The same for the other kinds, with a horizon for each host."""
    found: RunsByHost = defaultdict(list)
    for kind in other_kinds():
        _runs_of(kind).load(cursor, horizons, {}, found)
    return found


def first_after(cursor: Cursor, moments: dict[int, Micros]) -> dict[int, Micros]:
    """By device key: its first live reading after that moment, unless it was being read at the moment itself."""
    joined, parameters = horizons_of("gpu_key", moments)
    cursor.execute(
        f"""SELECT gpu_key, min(since) FROM {of_devices(cursor, moments)} JOIN {joined} USING (gpu_key)
        WHERE until >= horizon AND NOT imported GROUP BY gpu_key HAVING min(since) > min(horizon)""",
        parameters,
    )
    return dict(cursor.fetchall())


def times_with_readings(cursor: Cursor, table: str = "") -> list[Period]:
    """When any live host was reporting."""
    cursor.execute(f"""
        WITH covered AS (
            SELECT min(since) AS since, max(until) + step AS until FROM {table or of_devices(cursor)} run
            WHERE NOT imported GROUP BY step, run.since // step
        ), marked AS (
            SELECT *,
                since > max(until) OVER (ORDER BY since, until ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS starts
            FROM covered
        )
        SELECT min(since), max(until)
        FROM (SELECT *, count(*) FILTER (starts) OVER (ORDER BY since, until) AS number FROM marked) GROUP BY number
    """)
    return periods.union(cursor.fetchall())


def resets(cursor: Cursor, keys: list[int], since: Micros) -> dict[int, list[Micros]]:
    """By device key: when its readings resumed, or something that only a reset clears fell back."""
    found = defaultdict(list)
    cursor.execute(
        f"""SELECT gpu_key, since FROM {of_devices(cursor, keys)} WHERE until >= ?
        WINDOW by_time AS (PARTITION BY gpu_key, imported ORDER BY since)
        QUALIFY first_energy < lag(last_energy) OVER by_time OR since - lag(until) OVER by_time > {_GAP}
            OR recovery_action < lag(recovery_action) OVER by_time OR remap_pending < lag(remap_pending) OVER by_time
            OR ecc_uncorrected < lag(ecc_uncorrected) OVER by_time""",
        [since],
    )
    for key, at in cursor.fetchall():
        found[key].append(at)
    return found
