"""Says of each new reading, while it is being stored, whether it goes on with its device's state run or starts one."""

import numpy as np

from fleetview_collector.model.batch import COLUMN, Floats, Integers
from fleetview_collector.model.latest import LatestReadings, source_of
from fleetview_core.catalog.metrics import METRICS, Use, keys_for
from fleetview_core.catalog.nvml_codes import POWER_SAVING_STATE
from fleetview_core.model.facts import longest_gap

_SIGNALS = keys_for(Use.SIGNAL, METRICS)
_COLUMNS = np.array([COLUMN[key] for key in _SIGNALS])
_MASKS = [(_SIGNALS.index(one.key), one.signal_bits) for one in METRICS if one.signal_bits]
[_COUNTER] = (COLUMN[key] for key in keys_for(Use.SHOWS_RESET, METRICS))
_NO_VALUE = -(2.0**62)


def follows(
    latest: LatestReadings, keys: Integers, times: Integers, steps: Integers, imported: Integers, values: Floats
) -> Floats:
    """For rows in the order of key and time: the column `follows`, which holds for those that are not late."""
    sources = source_of(steps, imported)
    then, sources_then, values_then = latest.times[keys], latest.sources[keys], latest.rows(keys)
    # After a clock was put back, the newest reading is not the last in time.
    is_known = then == latest.highest[keys]
    if len(next_ones := np.flatnonzero((keys[1:] == keys[:-1]) & (times[:-1] >= then[1:])) + 1):
        before = next_ones - 1
        then[next_ones], sources_then[next_ones], values_then[next_ones] = (
            times[before],
            sources[before],
            values[before],
        )
    goes_on = (sources == sources_then) & (times - then <= longest_gap(steps))  # type: ignore[arg-type]
    goes_on &= (_signals(values) == _signals(values_then)).all(axis=1)
    goes_on &= ~(values[:, _COUNTER] < values_then[:, _COUNTER])
    return np.where(is_known, np.where(goes_on, then, times), np.nan)


def _signals(values: Floats) -> Floats:
    signals: Floats = np.fmax(values.take(_COLUMNS, axis=1), _NO_VALUE)
    for column, bits in _MASKS:
        known = signals[:, column]
        signals[:, column] = np.where(known == _NO_VALUE, known, known.astype(np.int64) & bits)
    widest = values[:, COLUMN["pcie_max_width"]]
    is_narrow = values[:, COLUMN["pcie_width"]] < np.where(np.isnan(widest), 16, widest)
    saves_power = is_narrow & (values[:, COLUMN["performance_state"]] >= POWER_SAVING_STATE)
    signals[saves_power, _SIGNALS.index("pcie_width")] = _NO_VALUE
    return signals
