"""Recall of clear faults on the simulated fleet: `python -m bench.anomaly_faults [SEED]`."""

import sys

import polars as pl

from fleetview_analysis.anomalies.scan import find_anomalies
from fleetview_core.util.times import MINUTE, from_iso
from tests.rig.workloads import Fleet

START = from_iso("2026-03-02T00:00:00Z")
FAULTS = {
    "thermal-outlier": ("+12 °C", "temperature_celsius", pl.col("temperature_celsius") + 12),
    "straggler": ("-20% clock", "sm_clock_mhz", pl.col("sm_clock_mhz") * 0.8),
}


def main(seed=1001):
    print("| Fault | Healthy past | Found within 10 loaded minutes | Within 30 |\n|---|---|---|---|")
    for past in (30, 360):
        fleet, onset = Fleet(1024, seed), START + past * MINUTE
        samples = pl.concat(fleet.frames(START, past + 90))
        victims = [listed[number % len(listed)].id for number, listed in enumerate(fleet.inventory.values())]
        is_faulty = pl.col("gpu").is_in(victims) & (pl.col("ts") >= onset)
        loaded = (
            samples.filter(is_faulty)
            .group_by("host", minute=pl.col("ts") // MINUTE)
            .agg(pl.col("utilization_percent").mean())
            .filter(pl.col("utilization_percent") >= 50)
            .sort("minute")
        )
        for cause, (label, column, change) in FAULTS.items():
            faulty = samples.with_columns(pl.when(is_faulty).then(change).otherwise(column).alias(column))
            faulty = faulty.filter(pl.col(column).is_not_null())
            cells = []
            for allowed in (10, 30):
                deadlines = loaded.filter(pl.int_range(pl.len()).over("host") == allowed)
                cut = faulty.join(deadlines.select("host", "minute"), on="host")
                cut = cut.filter(pl.col("ts") // MINUTE <= pl.col("minute"))
                incidents = [one for one in find_anomalies(cut, fleet.inventory) if one.cause == cause]
                found = {impact.gpu for one in incidents for impact in one.impacts} & set(victims)
                cells.append(f"{len(found)} of {cut['host'].n_unique()}")
            print(f"| {label} | {past} min | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
