"""The fast decoder. Hosts with like GPUs send the same bytes, apart from their resource, their components' names, and
fixed-width times and values. With those blanked, a request equals the layout of an earlier one, from whichever host,
and its numbers are gathered from known offsets."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import mul

import numpy as np
from numpy.typing import NDArray
from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics

from fleetview_collector.ingest.otlp import protobuf, resources
from fleetview_collector.ingest.otlp.plans import CHOOSING_KEYS, NAMING_KEYS, Names, Plan
from fleetview_collector.ingest.otlp.protobuf import BYTES, FIXED64, Irregular, fields
from fleetview_collector.model.batch import Floats, Integers
from fleetview_core.model import wire
from fleetview_core.model.facts import MAX_MESSAGE_LENGTH, MAX_NAME_LENGTH, HostFacts
from fleetview_core.parsers.dcgm.previous import PreviousScrapes

MAX_MESSAGE_BYTES = 256 * 1024
MAX_CACHE_BYTES = 32 * 2**20
MAX_LAYOUTS_PER_LENGTH = 16
MAX_HOSTS, MAX_CACHED_RESOURCE_BYTES = 32_768, 1024

_RESOURCE, _SCOPE_METRICS, _METRICS = 1, 2, 2
_GAUGE, _SUM, _OTHER_DATA = 5, 7, (9, 10, 11)
_DATA_POINTS = 1
_START_TIME, _TIME, _AS_DOUBLE, _AS_INT, _ATTRIBUTES = 2, 3, 4, 6, 7
_KEY, _VALUE, _STRING = 1, 2, 1
_WORD = np.dtype("<i8")


@dataclass(slots=True)
class _Texts:
    """The attributes' values of one length that may differ between hosts."""

    item: np.dtype[np.void]
    # Where they lie: every copy of the first name, then of the next, and last the values that nothing reads.
    offsets: Integers
    # For each name: where its first copy lies, and how many there are.
    firsts: list[int]
    copies: list[int]


@dataclass(eq=False, slots=True)
class Layout:
    """Of what follows the resource in one ResourceMetrics."""

    mask: NDArray[np.uint8]
    blanked: bytes
    texts: list[_Texts]
    plan: Plan
    # Those of the host that it was learnt from, and their texts in the order of `texts`.
    names: Names
    old_texts: list[str]
    # Where the times of the plan's points lie, and then their values.
    number_offsets: Integers
    is_double: NDArray[np.bool_]

    def match(self, body: bytes, start: int) -> dict[str, str] | None:
        """The names in place of the old ones, if the bytes from `start` on have this layout."""
        size, names = len(self.blanked), []
        if not self.blanked.startswith((np.frombuffer(body, np.uint8, size, start) & self.mask).data):
            return None
        for texts in self.texts:
            length = texts.item.itemsize
            found = np.ndarray((size - length + 1,), texts.item, body, start, (1,))[texts.offsets].tobytes()
            own = [body[start + at : start + at + length] for at in texts.firsts]
            expected = b"".join(map(mul, own, texts.copies))
            if not (found.startswith(expected) and found[len(expected) :].isascii()):
                return None
            names += own
        if len(set(names)) < len(names):
            return None
        try:
            return dict(zip(self.old_texts, map(bytes.decode, names), strict=True))
        except UnicodeDecodeError:
            return None

    def gather(self, body: bytes, start: int) -> Integers:
        words: Integers = np.ndarray((len(self.blanked) - 7,), _WORD, body, start, (1,))
        return words[self.number_offsets]

    def times_and_values(self, gathered: list[Integers]) -> tuple[Integers, Floats]:
        """With a row for each request."""
        words, count = np.array(gathered), len(self.is_double)
        return words[:, :count], np.where(self.is_double, words.view("<f8")[:, count:], words[:, count:])


class LayoutCache:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_length: dict[int, tuple[Layout, ...]] = {}
        self._bytes = 0
        self._host_of = lru_cache(MAX_HOSTS)(_host_of)
        self.hits = 0
        # dcgm-exporter's points have no cached layout, since their meaning depends on earlier ones.
        self.exporters = PreviousScrapes()

    def lookup(self, body: bytes, start: int, end: int) -> tuple[Layout, Names, Integers] | None:
        """For the serialised ResourceMetrics that lies there: its layout, its names, and its gathered numbers."""
        if not (resource := protobuf.first_message(body, start, end)):
            return None
        rest = resource[1]
        for layout in self._by_length.get(end - rest, ()):
            if (new := layout.match(body, rest)) is not None:
                host_of = self._host_of if rest - start <= MAX_CACHED_RESOURCE_BYTES else _host_of
                if not (facts := host_of(body[start:rest])):
                    return None
                self.hits += 1
                return layout, layout.names.renamed(facts, new), layout.gather(body, rest)
        return None

    def learn(self, message: bytes, plan: Plan, names: Names) -> None:
        """`message` is one valid ResourceMetrics."""
        resource = protobuf.first_message(message, 0, len(message))
        if not resource or len(message) > MAX_MESSAGE_BYTES or not len(plan.points):
            return
        try:
            layout = _layout_of(message[resource[1] :], plan, names)
        except Irregular:
            return
        with self._lock:
            if self._bytes > MAX_CACHE_BYTES:
                self._by_length, self._bytes = {}, 0
            size = len(layout.blanked)
            known = self._by_length.get(size, ())
            self._by_length[size] = (layout, *known[: MAX_LAYOUTS_PER_LENGTH - 1])
            if len(known) < MAX_LAYOUTS_PER_LENGTH:
                self._bytes += 2 * size + 100 * len(plan.points) + 4096


def _host_of(message: bytes) -> HostFacts | None:
    try:
        return resources.host_of(ResourceMetrics.FromString(message).resource)
    except resources.Unusable:
        return None


def _layout_of(data: bytes, plan: Plan, names: Names) -> Layout:
    numbers, times, values, is_double, attributes = [], [], [], [], []
    for point in _points(data):
        parts = list(fields(data, *point))
        fixed = [(number, at) for number, wire_type, at, _ in parts if wire_type == FIXED64]
        time = [at for number, at in fixed if number == _TIME]
        value = [(number, at) for number, at in fixed if number in (_AS_DOUBLE, _AS_INT)]
        if len(time) != 1 or len(value) != 1:
            raise Irregular
        times.append(time[0])
        values.append(value[0][1])
        is_double.append(value[0][0] == _AS_DOUBLE)
        numbers += [at for number, at in fixed if number in (_START_TIME, _TIME, _AS_DOUBLE, _AS_INT)]
        attributes += [part[2:] for part in parts if part[:2] == (_ATTRIBUTES, BYTES)]
    texts, mask = _texts(data, attributes), np.full(len(data), 0xFF, np.uint8)
    for offsets, length in [(np.array(numbers), 8), *((one.offsets, one.item.itemsize) for one in texts)]:
        mask[np.add.outer(offsets, np.arange(length))] = 0
    return Layout(
        mask,
        (np.frombuffer(data, np.uint8) & mask).tobytes(),
        texts,
        plan,
        names,
        [data[at : at + one.item.itemsize].decode() for one in texts for at in one.firsts],
        np.array([times, values])[:, plan.points].ravel(),
        np.array(is_double)[plan.points],
    )


def _texts(data: bytes, attributes: list[tuple[int, int]]) -> list[_Texts]:
    """Any other texts of the same lengths give the same plan, as long as the same names are equal."""
    named, unread = defaultdict[bytes, list[int]](list), defaultdict[int, list[int]](list)
    can_rename, parse = True, lru_cache(None)(_attribute)
    for start, end in attributes:
        key, text = parse(data[start:end])
        if key in NAMING_KEYS:
            # Such a name is refused, cut short or made from a number, and may then equal another.
            if text is None or len(text) > (MAX_MESSAGE_LENGTH if key == wire.SERVES else MAX_NAME_LENGTH):
                can_rename = False
            elif text:
                named[text].append(end - len(text))
        elif key not in CHOOSING_KEYS and text and text.isascii():
            unread[len(text)].append(end - len(text))
    by_length = defaultdict[int, list[list[int]]](list)
    for text, offsets in named.items() if can_rename else ():
        by_length[len(text)].append(offsets)
    return [
        _Texts(
            np.dtype((np.void, length)),
            np.array([at for offsets in (*by_length[length], unread[length]) for at in offsets]),
            [offsets[0] for offsets in by_length[length]],
            [len(offsets) for offsets in by_length[length]],
        )
        for length in sorted({*by_length, *unread})
    ]


def _attribute(data: bytes) -> tuple[str, bytes | None]:
    """Its key, and its value if that is a string. The string ends where `data` does."""
    parts = list(fields(data, 0, len(data)))
    if [part[:2] for part in parts] != [(_KEY, BYTES), (_VALUE, BYTES)]:
        raise Irregular
    value = list(fields(data, *parts[1][2:]))
    is_string = [part[:2] for part in value] == [(_STRING, BYTES)]
    return data[parts[0][2] : parts[0][3]].decode(), data[value[0][2] :] if is_string else None


def _points(data: bytes) -> Iterator[tuple[int, int]]:
    """The gauge and sum points, in the order that `plans.number_points` gives them."""
    if any(part[0] == _RESOURCE for part in fields(data, 0, len(data))):
        raise Irregular
    for scope in _children(data, 0, len(data), _SCOPE_METRICS):
        for metric in _children(data, *scope, _METRICS):
            kinds = [part for part in fields(data, *metric) if part[0] in (_GAUGE, _SUM, *_OTHER_DATA)]
            if len(kinds) > 1:
                raise Irregular
            for number, wire_type, start, end in kinds:
                if number in (_GAUGE, _SUM) and wire_type == BYTES:
                    yield from _children(data, start, end, _DATA_POINTS)


def _children(data: bytes, start: int, end: int, wanted: int) -> Iterator[tuple[int, int]]:
    return (part[2:] for part in fields(data, start, end) if part[:2] == (wanted, BYTES))
