"""The agent's own requests for a large simulated fleet, made quickly by patching one that its encoder laid out."""

import gzip

import numpy as np

from fleetview_agent.export.telemetry import Encoder
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.model.facts import NO_GPU, Reading

_SENTINEL = 7_000_000_000_000


class Payloads:
    def __init__(self, fleet):
        self._fleet, self._model = fleet, fleet.hosts[0]
        present = ~np.isnan(fleet.values(0, 0))
        self._cells, self.points = np.nonzero(present), int(present.sum())
        gpus = [*(card.identity.id for card in self._model.cards), NO_GPU]
        marks = _SENTINEL + 1000 * np.arange(present.size).reshape(present.shape)
        readings = [
            Reading(gpu, _SENTINEL, {METRICS[n].key: int(marks[row, n]) for n in np.flatnonzero(present[row])})
            for row, gpu in enumerate(gpus)
        ]
        self._template = Encoder(self._model.blank(), boot_time=1).metrics(readings)
        self._per_wire = np.array([METRICS[column].unit.per_wire for column in self._cells[1]])
        self._value_bytes = self._bytes_of([self._template.index(word.tobytes()) for word in self._words(marks)])
        stamp = np.int64(_SENTINEL * 1000).tobytes()
        self._time_bytes = self._bytes_of(
            [n for n in range(len(self._template)) if self._template.startswith(stamp, n)]
        )
        self._name_bytes = [
            self._bytes_of([n for n in range(len(self._template)) if self._template.startswith(name, n)], len(name))
            for name in self._names(self._model)
        ]

    def metrics(self, number, step, at):
        """Compressed as the agent's spool does it."""
        request = np.frombuffer(self._template, np.uint8).copy()
        for places, name in zip(self._name_bytes, self._names(self._fleet.hosts[number]), strict=True):
            request[places] = np.frombuffer(name, np.uint8)
        request[self._value_bytes] = self._words(self._fleet.values(number, step)).view(np.uint8).reshape(-1, 8)
        request[self._time_bytes] = np.array([at * 1000]).view(np.uint8)
        return gzip.compress(request.tobytes(), 6)

    def _words(self, table):
        values = table[self._cells]
        return np.where(self._per_wire == 1, values.astype(np.int64), (values / self._per_wire).view(np.int64))

    @staticmethod
    def _names(host):
        return [text.encode() for text in (host.name, host.blank().machine_id, *(c.identity.id for c in host.cards))]

    @staticmethod
    def _bytes_of(starts, length=8):
        return np.add.outer(starts, np.arange(length))
