"""Keeps the span table equal to `history.spans_of` over all readings, in whatever order those arrive."""

from collections import defaultdict
from pathlib import Path

from duckdb import DuckDBPyConnection as Cursor

from fleetview_analysis.model import periods
from fleetview_analysis.model.history import AT_FIRST, HIGH_WATER_SIGNALS, SIGNALS, StateRun
from fleetview_analysis.model.periods import Period
from fleetview_collector.store.db.database import get_meta, horizons_of, scalar, set_meta, transaction
from fleetview_collector.store.db.schema import UNSEALED
from fleetview_collector.store.samples import sealed
from fleetview_collector.store.samples.sealed import SHARD_KEYS
from fleetview_collector.store.state.registry import Registry
from fleetview_core.catalog.nvml_codes import HW_SLOWDOWN_BITS, POWER_SAVING_STATE
from fleetview_core.util.times import Micros

_DERIVED = {
    "clock_reasons": f"clock_reasons & {HW_SLOWDOWN_BITS}",
    "pcie_width": f"""CASE WHEN performance_state >= {POWER_SAVING_STATE} AND pcie_width < coalesce(pcie_max_width, 16)
        THEN NULL ELSE pcie_width END""",
}
_SIGNALS_OF_READING = ", ".join(f"{_DERIVED.get(key, key)} AS {key}" for key in SIGNALS)
_SAME_IN_A_SPAN = ", ".join(("step", "imported", *SIGNALS))

_AT_FIRST = ", ".join(AT_FIRST)
# The constant lets DuckDB skip the blocks of old spans.
_NEAR = "until >= low AND since <= high AND until >= $low"

# Nearly always, a GPU's new readings only carry its last span on. DuckDB updates rows fastest in their order.
_CARRIED_ON = f"""
    CREATE OR REPLACE TEMP TABLE carried AS
    WITH new AS (
        SELECT gpu_key, ts, step, imported, energy, hash({_SAME_IN_A_SPAN}) AS kind FROM (
            SELECT gpu_key, ts, energy, step, imported, {_SIGNALS_OF_READING}
            FROM {UNSEALED} WHERE arrived > $after AND arrived <= $upto
        )
    ), tail AS (
        SELECT gpu_key, max(until) AS ts, arg_max(rowid, until) AS place, arg_max_null(last_energy, until) AS energy,
            arg_max(hash({_SAME_IN_A_SPAN}), until) AS kind
        FROM span SEMI JOIN new USING (gpu_key) WHERE until >= $low GROUP BY gpu_key
    ), marked AS (
        SELECT *, kind = lag(kind) OVER by_time AND ts - lag(ts) OVER by_time BETWEEN 1 AND step * 7 // 2
            AND coalesce(energy >= lag(energy) OVER by_time, true) AS follows
        FROM (FROM tail UNION ALL BY NAME FROM new) WINDOW by_time AS (PARTITION BY gpu_key ORDER BY place, ts)
    )
    SELECT gpu_key, min(ts) AS was_until, max(ts) AS until, arg_max_null(energy, ts) AS last_energy, max(step) AS step,
        max(place) AS place, bool_or(imported) AS imported
    FROM marked GROUP BY gpu_key HAVING count(place) = 1 AND count_if(follows) = count(*) - 1 ORDER BY place
"""

# For each other GPU with new readings, the window to derive again: far enough to reach a neighbour on either side.
_WINDOWS_OF = """
    CREATE OR REPLACE TEMP TABLE dirty AS
    SELECT gpu_key, min(ts) - max(step) * 7 // 2 - 1 AS low, max(ts) + max(step) * 7 // 2 + 1 AS high
    FROM {readings} GROUP BY ALL
"""
_WINDOWS = _WINDOWS_OF.format(
    readings=f"{UNSEALED} ANTI JOIN carried USING (gpu_key) WHERE arrived > $after AND arrived <= $upto"
)

# Every reading in the windows as a span of its own, plus the parts of old spans that stick out of them; then
# neighbours that agree are joined.
_REBUILD = f"""
    CREATE OR REPLACE TEMP TABLE rebuilt AS
    WITH single AS MATERIALIZED (
        SELECT gpu_key, ts AS since, ts AS until, energy AS first_energy, energy AS last_energy, step, imported,
            {_SIGNALS_OF_READING}, {_AT_FIRST}
        FROM {{readings}} JOIN dirty USING (gpu_key) WHERE ts BETWEEN low AND high AND ts BETWEEN $low AND $high
    ), edge AS (
        SELECT gpu_key, min(since) AS first_read, max(since) AS last_read FROM single GROUP BY ALL
    ), old AS (
        FROM span JOIN dirty USING (gpu_key) JOIN edge USING (gpu_key) WHERE {_NEAR}
    ), piece AS (
        FROM single
        UNION ALL SELECT gpu_key, since, first_read, first_energy, NULL, {_SAME_IN_A_SPAN}, {_AT_FIRST}
        FROM old WHERE since < low
        UNION ALL SELECT gpu_key, last_read, until, NULL, last_energy, {_SAME_IN_A_SPAN}, {_AT_FIRST}
        FROM old WHERE until > high
    ), marked AS (
        SELECT *, lag(hash({_SAME_IN_A_SPAN})) OVER by_time IS DISTINCT FROM hash({_SAME_IN_A_SPAN})
            OR since - lag(until) OVER by_time > step * 7 // 2
            OR first_energy < lag(last_energy) OVER by_time AS starts
        FROM piece WINDOW by_time AS (PARTITION BY gpu_key ORDER BY since, until)
    ), numbered AS (
        SELECT *, count_if(starts) OVER (PARTITION BY gpu_key ORDER BY since, until) AS number FROM marked
    )
    SELECT gpu_key, min(since) AS since, max(until) AS until,
        first(first_energy ORDER BY since, until) AS first_energy,
        last(last_energy ORDER BY since, until) AS last_energy, {_SAME_IN_A_SPAN},
        {", ".join(f"first({key} ORDER BY since, until) AS {key}" for key in AT_FIRST)}
    FROM numbered GROUP BY gpu_key, number, {_SAME_IN_A_SPAN}
"""


def update(cursor: Cursor, upto: Micros) -> tuple[list[int], list[Period]]:
    """Takes in the readings that arrived by `upto`.

    Returns the keys of the devices that have a new span, and times at which live hosts are now known to have reported.
    """
    after = int(get_meta(cursor, "spans_upto") or 0)
    if upto <= after:
        return [], []
    with transaction(cursor):
        reported = _carry_on(cursor, after, upto)
        cursor.execute(_WINDOWS, {"after": after, "upto": upto})
        if (started := _derive_dirty(cursor)) is not None:
            reported = periods.union(reported + times_with_readings(cursor, "rebuilt"))
        set_meta(cursor, "spans_upto", upto)
    return started or [], reported


def add_sealed(cursor: Cursor, path: Path) -> None:
    """Takes in a listed file's readings, which have no time of arrival."""
    cursor.execute(_WINDOWS_OF.format(readings=sealed.parquet([path])))
    _derive_dirty(cursor)


def _derive_dirty(cursor: Cursor) -> list[int] | None:
    """The keys of the devices that have a new span; None if no window was dirty."""
    low, high = cursor.execute("SELECT min(low), max(high) FROM dirty").fetchall()[0]
    if low is None:
        return None
    shards = scalar(cursor, f"SELECT list(DISTINCT gpu_key // {SHARD_KEYS} * {SHARD_KEYS}) FROM dirty")
    with sealed.between(cursor, low, high, shards) as source:
        cursor.execute(_REBUILD.format(readings=source), {"low": low, "high": high})
    started = scalar(
        cursor,
        f"""SELECT list(DISTINCT gpu_key) FROM rebuilt
        ANTI JOIN (SELECT gpu_key, since FROM span JOIN dirty USING (gpu_key) WHERE {_NEAR}) USING (gpu_key, since)""",
        {"low": low},
    )
    cursor.execute(f"DELETE FROM span USING dirty WHERE span.gpu_key = dirty.gpu_key AND {_NEAR}", {"low": low})
    cursor.execute("INSERT INTO span BY NAME FROM rebuilt")
    return started or []


def _carry_on(cursor: Cursor, after: Micros, upto: Micros) -> list[Period]:
    """Returns the live times that the spans have gained."""
    new = f"FROM {UNSEALED} WHERE arrived > ? AND arrived <= ?"
    low = scalar(cursor, f"SELECT min(ts - step * 7 // 2) {new}", [after, upto]) or 0
    cursor.execute(_CARRIED_ON, {"after": after, "upto": upto, "low": low})
    cursor.execute(
        """UPDATE span SET until = carried.until, last_energy = carried.last_energy FROM carried
        WHERE span.rowid = carried.place AND span.until >= ?""",
        [low],
    )
    return times_with_readings(cursor, "(SELECT was_until AS since, until, step, imported FROM carried)")


def by_host(cursor: Cursor, registry: Registry, horizons: dict[int, Micros]) -> dict[str, list[StateRun]]:
    """By device key: the spans from its horizon on, with the last one before, and all imported ones."""
    found, seen = defaultdict(list), set()
    joined, parameters = horizons_of("gpu_key", horizons)
    cursor.execute(
        f"""SELECT gpu_key, since, until, step, imported, first_energy < lag(last_energy) OVER by_time,
            [{", ".join(f"max({key}) OVER by_time" for key in HIGH_WATER_SIGNALS)}], [{_AT_FIRST}],
            {", ".join(SIGNALS)}
        FROM span JOIN {joined} USING (gpu_key)
        WINDOW by_time AS (PARTITION BY gpu_key, imported ORDER BY since)
        QUALIFY imported OR coalesce(lead(since) OVER by_time >= horizon, true) ORDER BY since, gpu_key""",
        parameters,
    )
    for key, since, until, step, imported, restarted, best, at_first, *values in cursor.fetchall():
        signals = {name: value for name, value in zip(SIGNALS, values, strict=True) if value is not None}
        device = registry.devices[key]
        span = StateRun(device.gpu.id, since, until, step, signals, bool(restarted), imported)
        span.at_first = {name: value for name, value in zip(AT_FIRST, at_first, strict=True) if value is not None}
        if (key, imported) not in seen:
            seen.add((key, imported))
            span.best_before = {name: value or 0 for name, value in zip(HIGH_WATER_SIGNALS, best, strict=True)}
        found[device.host.name].append(span)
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
        """SELECT gpu_key, since FROM span WHERE gpu_key IN (SELECT unnest(?::INTEGER[])) AND until >= ?
        WINDOW by_time AS (PARTITION BY gpu_key, imported ORDER BY since)
        QUALIFY first_energy < lag(last_energy) OVER by_time OR since - lag(until) OVER by_time > step * 7 // 2
            OR recovery_action < lag(recovery_action) OVER by_time OR remap_pending < lag(remap_pending) OVER by_time
            OR ecc_uncorrected < lag(ecc_uncorrected) OVER by_time""",
        [keys, since],
    )
    for key, at in cursor.fetchall():
        found[key].append(at)
    return found
