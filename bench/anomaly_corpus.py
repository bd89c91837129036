"""Real recordings, as they are and with faults injected: `python -m bench.anomaly_corpus CORPUS/series`."""

import statistics
import sys
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.ensemble import IsolationForest

from fleetview.support import importing
from fleetview_analysis.anomalies.scan import find_anomalies
from fleetview_core.catalog.metrics import BY_KEY
from fleetview_core.parsers.recording import Hints
from fleetview_core.util import times
from fleetview_core.util.times import MINUTE, SECOND

HEALTHY = ("pgolf_8xh100_a1", "pgolf_8xh100_a2", "pgolf_4xh100_c")
COLUMNS = {
    "plato_noheader": ("timestamp", "utilization.gpu", "-", "memory.used", "-", "temperature.gpu", "power.draw"),
}
TEMPERATURE, CLOCK = "temperature_celsius", "sm_clock_mhz"
FEATURES = (TEMPERATURE, CLOCK, "power_watts", "utilization_percent")
FAULTS = {
    "thermal-outlier": [(f"+{size} °C", pl.col(TEMPERATURE) + size) for size in (4, 6, 8, 10, 12, 16, 25)],
    "straggler": [(f"-{size}% clock", pl.col(CLOCK) * (1 - size / 100)) for size in (5, 10, 12, 15, 20, 30)],
}
LOADED = pl.col("utilization_percent") >= 50
# Loaded minutes: before the fault begins, and for finding it.
HEALTHY_MINUTES, DEADLINE = 5, 10


def recording(path):
    """Its samples, and its GPUs."""
    read, _ = importing.read(*importing.sources(str(path), Hints(times.now(), columns=COLUMNS.get(path.stem, ())), {}))
    (facts,) = read.hosts.values()
    rows = [
        {"host": path.stem, "gpu": one.gpu, "ts": one.at}
        | {BY_KEY[key].column: float(BY_KEY[key].to_column(value)) for key, value in one.values.items()}
        for one in facts.readings
    ]
    return pl.DataFrame(rows, infer_schema_length=None).sort("ts"), facts.gpus


def loaded_clock(samples):
    """The time at which each whole number of loaded minutes has passed."""
    seconds = samples.group_by(second=pl.col("ts") // SECOND).agg(LOADED.mean().alias("share")).sort("second")
    return (seconds.filter(pl.col("share") >= 0.5)["second"] * SECOND).to_list()[::60]


def sustained(samples, alarming):
    """The baselines' alarms: the (host, GPU) pairs for which most readings alarm in 3 minutes running."""
    minutes = samples.group_by("host", "gpu", minute=pl.col("ts") // MINUTE).agg(bad=alarming.mean() > 0.5)
    running = pl.col("bad").cast(pl.Int8).rolling_sum(3).over("host", "gpu") == 3
    return set(minutes.sort("minute").filter(running).select("host", "gpu").rows())


def thresholds(samples, _):
    return sustained(samples, (pl.col(TEMPERATURE) >= 80) | (LOADED & (pl.col(CLOCK) < 0.8 * 1980)))


def isolation_forest(samples, forest):
    # One reading in 10 s, as an agent would give.
    thinned = samples.unique(["host", "gpu", pl.col("ts") // (10 * SECOND)], keep="first", maintain_order=True)
    return sustained(thinned.with_columns(odd=forest.predict(thinned.select(FEATURES).to_numpy()) < 0), pl.col("odd"))


def injected(samples, change, onset):
    """A copy of the host for each GPU, named after the GPU that is faulty in it."""
    return pl.concat(
        samples.with_columns(
            pl.when((pl.col("gpu") == gpu) & (pl.col("ts") >= onset))
            .then(change.round())
            .otherwise(column)
            .alias(column),
            host=pl.lit(gpu),
        )
        for column in change.meta.root_names()
        for gpu in samples["gpu"].unique().sort()
    )


def alarms_by_minute(samples, deadlines, cause):
    """For each deadline, the (host, GPU) pairs with an incident of that cause, from the readings up to then."""
    cut = pl.concat(
        samples.filter(pl.col("ts") <= at).with_columns(host=pl.format("{} {}", pl.lit(number), "host"))
        for number, at in enumerate(deadlines)
    )
    alarms = [set() for _ in deadlines]
    for incident in find_anomalies(cut):
        number, host = incident.host.split()
        if incident.cause == cause:
            alarms[int(number)] |= {(host, impact.gpu) for impact in incident.impacts}
    return alarms


def main(folder):
    recordings = {path.stem: recording(path) for path in sorted(folder.glob("*.csv"))}
    for name, (samples, gpus) in recordings.items():
        found = find_anomalies(samples, {name: gpus})
        print(f"{name}: {'; '.join(f'{one.cause}, {one.summary}' for one in found) or 'nothing'}")

    cases = []
    for name in HEALTHY:
        samples = recordings[name][0]
        marks = loaded_clock(samples)
        onset, deadlines = marks[HEALTHY_MINUTES], marks[HEALTHY_MINUTES + 1 :][:DEADLINE]
        past = samples.filter(pl.col("ts") < onset).select(FEATURES).to_numpy()
        cases.append((samples, onset, deadlines, IsolationForest(random_state=0).fit(past)))
        print(f"{name}: faults are followed for {len(deadlines)} loaded minutes")
    total = sum(samples["gpu"].n_unique() for samples, *_ in cases)
    print(f"\n| Fault | fleetview, of {total} | Median delay | Fixed thresholds | IsolationForest |\n{'|---' * 5}|")
    alarmed = [sum(len(rule(one, forest)) for one, *_, forest in cases) for rule in (thresholds, isolation_forest)]
    print(
        f"| None: false alarms | {sum(len(find_anomalies(one)) for one, *_ in cases)} | | {alarmed[0]} | {alarmed[1]} |"
    )
    blamed = 0
    for cause, faults in FAULTS.items():
        for label, change in faults:
            delays, baselines = [], np.zeros(2, int)
            for samples, onset, deadlines, forest in cases:
                faulty = injected(samples, change, onset)
                alarms = alarms_by_minute(faulty, deadlines, cause)
                blamed += sum(host != gpu for host, gpu in alarms[-1])
                for gpu in samples["gpu"].unique():
                    delays += [minute for minute, pairs in enumerate(alarms, 1) if (gpu, gpu) in pairs][:1]
                watched = faulty.filter(pl.col("host") == pl.col("gpu"), pl.col("ts").is_between(onset, deadlines[-1]))
                baselines += [len(rule(watched, forest)) for rule in (thresholds, isolation_forest)]
            delay = f"{statistics.median(delays):g} min" if delays else ""
            print(f"| {label} | {len(delays)} | {delay} | {baselines[0]} | {baselines[1]} |")
    print(f"\nHealthy siblings blamed in all those runs: {blamed}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
