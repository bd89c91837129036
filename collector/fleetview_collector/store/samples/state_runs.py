"""Keeps each kind's state runs equal to `history.state_runs_of` over all readings, in whatever order those arrive.

That function must work without a database, and is far too slow for a fleet. Both take their signals from the
catalogue, and a randomised test holds them equal.
"""

from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model import periods
from fleetview_analysis.model.history import Origin, StateRun
from fleetview_analysis.model.periods import Period
from fleetview_collector.store.db import feed, schema
from fleetview_collector.store.db.database import Database, horizons_of, scalar, transaction
from fleetview_collector.store.samples import sealed
from fleetview_collector.store.samples.sealed import SHARD_KEYS
from fleetview_core.catalog.components import GPU, ComponentKind, gpu_or_host, other_kinds
from fleetview_core.catalog.metrics import METRICS, Use, keys_for
from fleetview_core.catalog.nvml_codes import POWER_SAVING_STATE
from fleetview_core.model.facts import longest_gap_sql
from fleetview_core.util.times import Micros

# By device key: its host, and its id as stored.
Names = Mapping[int, tuple[str, str]]
# By host and origin.
RunsByHost = defaultdict[tuple[str, Origin], list[StateRun]]

# Its name as a consumer of the change feed.
CONSUMER = "spans"

_GAP = longest_gap_sql("step")
_PCIE_WIDTH = f"""CASE WHEN performance_state >= {POWER_SAVING_STATE} AND pcie_width < coalesce(pcie_max_width, 16)
    THEN NULL ELSE pcie_width END"""
# The constant lets DuckDB skip the blocks of old runs.
_NEAR = "until >= low AND since <= high AND until >= $low"
_NEW = "arrived > $after AND arrived <= $upto"


class _Runs:
    """The state runs of one kind. A host's own are with its GPUs'."""

    def __init__(self, kind: ComponentKind) -> None:
        is_gpu = kind == GPU
        metrics = METRICS if is_gpu else kind.metrics
        self._kind, self._table = kind, schema.run_table(kind)
        self._unsealed = "(FROM {} UNION ALL BY NAME FROM {})".format(*schema.reading_tables(kind))
        # Temporary tables: the runs that only grow, the periods to derive again, and the runs that replace those.
        self.carried, self._dirty, self.rebuilt = (f"{name}_{self._table}" for name in ("carried", "dirty", "rebuilt"))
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

    def carry_on(self, cursor: Cursor, arrivals: dict[str, Micros]) -> list[str]:
        """Nearly always, new readings only lengthen their component's last run. Returns the SQL that does so."""
        key, same, last = self._key, self._same, self._last
        low = scalar(cursor, f"SELECT min(ts - {_GAP}) FROM {self._unsealed} WHERE {_NEW}", arrivals) or 0
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {self.carried} AS
            WITH new AS (
                SELECT {key}, ts, step, imported, counted, hash({same}) AS alike FROM (
                    SELECT {key}, ts, {self._count} AS counted, {self._of_reading} FROM {self._unsealed} WHERE {_NEW}
                )
            ), tail AS (
                SELECT {key}, max(until) AS ts, arg_max(rowid, until) AS place, arg_max_null({last}, until) AS counted,
                    arg_max(hash({same}), until) AS alike
                FROM {self._table} SEMI JOIN new USING ({key}) WHERE until >= $low GROUP BY {key}
            ), marked AS (
                SELECT *, alike = lag(alike) OVER by_time AND ts - lag(ts) OVER by_time BETWEEN 1 AND {_GAP}
                    AND coalesce(counted >= lag(counted) OVER by_time, true) AS follows
                FROM (FROM tail UNION ALL BY NAME FROM new) WINDOW by_time AS (PARTITION BY {key} ORDER BY place, ts)
            )
            SELECT {key}, min(ts) AS since, max(ts) AS until, arg_max_null(counted, ts) AS counted, max(step) AS step,
                max(place) AS place, bool_or(imported) AS imported
            FROM marked GROUP BY {key} HAVING count(place) = 1 AND count_if(follows) = count(*) - 1
            -- DuckDB updates rows fastest in their order.
            ORDER BY place""",
            arrivals | {"low": low},
        )
        return [
            f"""UPDATE {self._table} run SET until = carried.until, {last} = carried.counted FROM {self.carried} carried
            WHERE {self._same_key("carried")} AND run.until = carried.since AND run.until >= {low:d}"""
        ]

    def the_rest(self) -> str:
        return f"{self._unsealed} ANTI JOIN {self.carried} USING ({self._key}) WHERE {_NEW}"

    def _same_key(self, other: str) -> str:
        return " AND ".join(f"run.{column} = {other}.{column}" for column in self._key_columns)

    def derive(self, cursor: Cursor, readings: str, parameters: object = None) -> tuple[list[int], list[str]]:
        """Derives the runs again around these readings, far enough to reach a neighbour on either side.

        Returns a device key for each host with a new run, and the SQL that stores the runs, if there are any.
        """
        key, table, gap = self._key, self._table, longest_gap_sql("max(step)")
        cursor.execute(
            f"""CREATE OR REPLACE TEMP TABLE {self._dirty} AS
            SELECT {key}, min(ts) - {gap} - 1 AS low, max(ts) + {gap} + 1 AS high FROM {readings} GROUP BY ALL""",
            parameters,
        )
        low, high = cursor.execute(f"SELECT min(low), max(high) FROM {self._dirty}").fetchall()[0]
        if low is None:
            return [], []
        shards = f"SELECT list(DISTINCT gpu_key // {SHARD_KEYS} * {SHARD_KEYS}) FROM {self._dirty}"
        keys = scalar(cursor, shards) if self._kind == GPU else None
        with sealed.between(cursor, low, high, keys, self._kind) as source:
            cursor.execute(self._rebuilding(source), {"low": low, "high": high})
        started = scalar(
            cursor,
            f"""SELECT list(gpu_key) FROM device SEMI JOIN (
                FROM {self.rebuilt}
                ANTI JOIN (FROM {table} JOIN {self._dirty} USING ({key}) WHERE {_NEAR}) USING ({key}, since)
            ) USING ({self._key_columns[0]})""",
            {"low": low},
        )
        near = _NEAR.replace("$low", f"{low:d}")
        stale = f"DELETE FROM {table} run USING {self._dirty} d WHERE {self._same_key('d')} AND {near}"
        return started or [], [stale, f"INSERT INTO {table} BY NAME FROM {self.rebuilt}"]

    def _rebuilding(self, readings: str) -> str:
        """Each reading as a run of its own, plus the parts of old runs that stick out; then equal neighbours join."""
        key, same, first, last = self._key, self._same, self._first, self._last
        at_first = "".join(f", {column}" for column in self._at_first)
        return f"""CREATE OR REPLACE TEMP TABLE {self.rebuilt} AS
            WITH single AS MATERIALIZED (
                SELECT {key}, ts AS since, ts AS until, {self._count} AS {first}, {self._count} AS {last},
                    {self._of_reading}{at_first}
                FROM {readings} JOIN {self._dirty} USING ({key})
                WHERE ts BETWEEN low AND high AND ts BETWEEN $low AND $high
            ), edge AS (
                SELECT {key}, min(since) AS first_read, max(since) AS last_read FROM single GROUP BY ALL
            ), old AS (
                FROM {self._table} JOIN {self._dirty} USING ({key}) JOIN edge USING ({key}) WHERE {_NEAR}
            ), piece AS (
                FROM single
                UNION ALL SELECT {key}, since, first_read, {first}, NULL, {same}{at_first} FROM old WHERE since < low
                UNION ALL SELECT {key}, last_read, until, NULL, {last}, {same}{at_first} FROM old WHERE until > high
            ), marked AS (
                SELECT *, lag(hash({same})) OVER by_time IS DISTINCT FROM hash({same})
                    OR since - lag(until) OVER by_time > {_GAP} OR {first} < lag({last}) OVER by_time AS starts
                FROM piece WINDOW by_time AS (PARTITION BY {key} ORDER BY since, until)
            ), numbered AS (
                SELECT *, count_if(starts) OVER (PARTITION BY {key} ORDER BY since, until) AS number FROM marked
            )
            SELECT {key}, min(since) AS since, max(until) AS until, last({last} ORDER BY since, until) AS {last},
                {", ".join(f"first({one} ORDER BY since, until) AS {one}" for one in (first, *self._at_first))}, {same}
            FROM numbered GROUP BY {key}, number, {same}"""

    def load(self, cursor: Cursor, horizons: dict[Any, Micros], names: Names, found: RunsByHost) -> None:
        """`horizons` are by the first column of the key."""
        joined, parameters = horizons_of(self._key_columns[0], horizons)
        cursor.execute(
            f"""SELECT {"gpu_key, NULL, NULL" if self._kind == GPU else "host, id, serves"},
                since, until, step, imported, {self._first} < lag({self._last}) OVER by_time,
                [{", ".join(f"max({key}) OVER by_time" for key in self._high_water)}], [{", ".join(self._at_first)}],
                {", ".join(self._signals)}
            FROM {self._table} JOIN {joined} USING ({self._key_columns[0]})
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
    arrivals = {"after": feed.offset(cursor, CONSUMER), "upto": upto}
    if upto <= arrivals["after"]:
        return [], []
    started, reported, statements = list[int](), list[Period](), list[str]()
    with transaction(cursor):
        for kind in (GPU, *other_kinds()):
            runs = _runs_of(kind)
            growing = runs.carry_on(cursor, arrivals)
            keys, replacing = runs.derive(cursor, runs.the_rest(), arrivals)
            started, statements = started + keys, statements + growing + replacing
            for table in (runs.carried, *[runs.rebuilt] * bool(replacing)) if kind == GPU else ():
                reported += times_with_readings(cursor, table)

    def store() -> None:
        cursor.execute(";".join(statements))
        feed.set_offset(cursor, CONSUMER, upto)

    database.write_prepared(cursor, store)
    return started, periods.union(reported)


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
        f"""SELECT gpu_key, min(since) FROM span JOIN {joined} USING (gpu_key) WHERE until >= horizon AND NOT imported
        GROUP BY gpu_key HAVING min(since) > min(horizon)""",
        parameters,
    )
    return dict(cursor.fetchall())


def times_with_readings(cursor: Cursor, table: str = "span") -> list[Period]:
    """When any live host was reporting."""
    cursor.execute(f"""
        WITH covered AS (SELECT DISTINCT since, until + step AS until FROM {table} WHERE NOT imported),
        marked AS (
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
        f"""SELECT gpu_key, since FROM span WHERE gpu_key IN (SELECT unnest(?::INTEGER[])) AND until >= ?
        WINDOW by_time AS (PARTITION BY gpu_key, imported ORDER BY since)
        QUALIFY first_energy < lag(last_energy) OVER by_time OR since - lag(until) OVER by_time > {_GAP}
            OR recovery_action < lag(recovery_action) OVER by_time OR remap_pending < lag(remap_pending) OVER by_time
            OR ecc_uncorrected < lag(ecc_uncorrected) OVER by_time""",
        [keys, since],
    )
    for key, at in cursor.fetchall():
        found[key].append(at)
    return found
