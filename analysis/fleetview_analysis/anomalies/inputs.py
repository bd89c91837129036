"""The metrics that the anomaly rules read."""

from fleetview_core.catalog.metrics import BY_KEY, GPU_METRICS, Use, keys_for

ERROR_RATES = {metric.key: metric.error_rate for metric in GPU_METRICS if metric.error_rate}
COUNTERS = tuple(ERROR_RATES)
AVERAGED = keys_for(Use.ANOMALIES, GPU_METRICS)
METRICS = tuple(
    BY_KEY[key] for key in (*AVERAGED, *COUNTERS, "ecc_corrected_lifetime", "sm_clock", "memory_clock", "clock_reasons")
)
