"""Live dcgm-exporter samples to deliveries."""

from collections.abc import Iterable

import numpy as np

from fleetview_collector.model.batch import COLUMN, IngestBatch, Rows
from fleetview_core.model.facts import HostFacts
from fleetview_core.parsers.dcgm import facts as dcgm_facts
from fleetview_core.parsers.dcgm.previous import PreviousScrapes
from fleetview_core.parsers.dcgm.values import Sample
from fleetview_core.util.times import Micros


def of(facts: HostFacts, samples: Iterable[Sample], memory: PreviousScrapes, interval: Micros | None) -> IngestBatch:
    dcgm_facts.add(facts, samples, memory, interval)
    readings, facts.readings = facts.readings, []
    if not readings:
        return IngestBatch(facts)
    gpus = {gpu: position for position, gpu in enumerate(dict.fromkeys(reading.gpu for reading in readings))}
    values = np.full((len(readings), len(COLUMN)), np.nan)
    for row, reading in enumerate(readings):
        values[row, [COLUMN[key] for key in reading.values]] = list(reading.values.values())
    gpu_index = np.array([gpus[reading.gpu] for reading in readings], np.int64)
    return IngestBatch(facts, Rows(tuple(gpus), gpu_index, np.array([one.at for one in readings], np.int64), values))
