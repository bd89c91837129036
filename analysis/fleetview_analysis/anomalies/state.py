"""All that the rules know of a host's past: one record of fixed size for each GPU."""

from dataclasses import dataclass

import numpy as np

from fleetview_analysis.anomalies import counters, thermal, tracking
from fleetview_analysis.anomalies.moment import HABITS
from fleetview_analysis.anomalies.tracking import RULES, AnomalousPeriod
from fleetview_core.model.facts import stable_id

RECORD = np.dtype([*HABITS, *tracking.FIELDS, *thermal.FIELDS, *counters.FIELDS], align=True)
# Records saved under another layout cannot be read.
LAYOUT = stable_id(RECORD.descr, RECORD.itemsize)[:8]


@dataclass
class AnomalyState:
    """One host's records, in the order of `gpus`."""

    gpus: tuple[int, ...] = ()
    records: bytes = b""
    # Every minute before this one has been judged.
    until: int = 0
    has_open: bool = False

    def keep_only(self, gpus: set[int]) -> None:
        kept = [slot for slot, gpu in enumerate(self.gpus) if gpu in gpus]
        self.records = b"".join(self.records[slot * RECORD.itemsize : (slot + 1) * RECORD.itemsize] for slot in kept)
        self.gpus = tuple(self.gpus[slot] for slot in kept)

    def open_anomalies(self) -> list[AnomalousPeriod]:
        cells = np.frombuffer(self.records, RECORD)
        return [
            tracking.anomaly_of(cells[rule][slot], self.gpus[slot], rule)
            for rule in RULES
            for slot in np.flatnonzero(cells[rule]["open"])
        ]
