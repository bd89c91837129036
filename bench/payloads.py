"""A simulated host's requests, byte for byte as the agent's encoder gives them, which is by stock protobuf.

Those of readings are made quickly, by patching one that the encoder laid out for a host of the same shape.
"""

import gzip
import re

import numpy as np

from fleetview_agent.export.telemetry import Encoder
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.model.facts import NO_GPU, Reading

_TIME, _BOOT, _FIRST_VALUE = 7_000_000_000_000, 6_000_000_000_000, 8_000_000_000_000
_templates = {}


def metrics(host, steps):
    """A request for each step, and the points in one."""
    steps = np.array(steps)
    values = host.values(steps)
    present = np.isfinite(values[0])
    shape = (host.model.pool, len(host.name), present.tobytes())
    if shape not in _templates:
        _templates[shape] = _Template(host, present)
    return _templates[shape].requests(host, host.time_of(steps), values), int(present.sum())


def logs(facts):
    return Encoder(facts, _BOOT).logs(facts)


def packed(request):
    """As the agent's sender compresses it."""
    return gzip.compress(request, 6)


def encoded(host, at, values, boot_time):
    """The slow way, by the encoder alone."""
    readings = [
        Reading(gpu, at, {METRICS[n].key: int(row[n]) for n in np.flatnonzero(np.isfinite(row))})
        for gpu, row in zip([*(card.identity.id for card in host.cards), NO_GPU], values, strict=True)
    ]
    return Encoder(host.blank(), boot_time).metrics(readings)


def boot_time_of(host):
    return host.time_of(host.number)


class _Template:
    def __init__(self, host, present):
        marks = np.where(present, _FIRST_VALUE + 1000 * np.arange(present.size).reshape(present.shape), np.nan)
        self._bytes, self._cells = encoded(host, _TIME, marks, _BOOT), np.nonzero(present)
        self._per_wire = np.array([METRICS[column].unit.per_wire for column in self._cells[1]])
        self._values = np.concatenate([self._places(word.tobytes()) for word in self._words(marks[None])[0]]).ravel()
        self._times, self._boots = (self._places(np.int64(at * 1000).tobytes()) for at in (_TIME, _BOOT))
        self._names = [self._places(name) for name in _names(host)]

    def requests(self, host, stamps, values):
        request, made = np.frombuffer(self._bytes, np.uint8).copy(), []
        for places, name in zip(self._names, _names(host), strict=True):
            request[places] = np.frombuffer(name, np.uint8)
        request[self._boots] = np.array([boot_time_of(host) * 1000]).view(np.uint8)
        for stamp, words in zip((stamps * 1000)[:, None], self._words(values), strict=True):
            request[self._times], request[self._values] = stamp.view(np.uint8), words.view(np.uint8)
            made.append(request.tobytes())
        return made

    def _words(self, tables):
        values = np.ascontiguousarray(tables[:, *self._cells])
        return np.where(self._per_wire == 1, values.astype(np.int64), (values / self._per_wire).view(np.int64))

    def _places(self, part):
        starts = [found.start() for found in re.finditer(re.escape(part), self._bytes)]
        return np.add.outer(np.array(starts, int), np.arange(len(part)))


def _names(host):
    return [text.encode() for text in (host.name, host.pending.machine_id, *(one.identity.id for one in host.cards))]
