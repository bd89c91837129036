"""The fast decoder. A host sends the same bytes every time, apart from fixed-width times and values; with those
blanked, a hash finds the plan made for an earlier request, and the numbers are gathered from known offsets."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fleetview_collector.ingest.otlp.plans import Plan
from fleetview_collector.ingest.otlp.protobuf import BYTES, FIXED64, VARINT, Irregular, fields
from fleetview_collector.model.batch import Floats, Integers
from fleetview_core.parsers.dcgm.previous import PreviousScrapes

MAX_MESSAGE_BYTES = 256 * 1024
MAX_PLANS = 32_768
MAX_SHAPE_BYTES = 32 * 2**20
MAX_SHAPES_PER_LENGTH = 8

_SCOPE_METRICS = _METRICS = 2
_GAUGE, _SUM, _OTHER_DATA = 5, 7, (9, 10, 11)
_DATA_POINTS = 1
_START_TIME, _TIME, _AS_DOUBLE, _AS_INT = 2, 3, 4, 6

# One in each row.
Messages = NDArray[np.uint8]


@dataclass(eq=False, slots=True)
class _Shape:
    """Where the numbers lie. Hosts with like GPUs and names of one length share it."""

    mask: NDArray[np.uint8]
    time_offsets: Integers
    value_offsets: Integers
    is_double: NDArray[np.bool_]
    # Where its tags and lengths lie, and what they are.
    frame: NDArray[np.int32]
    framing: bytes
    # The first plan of this shape, whose arrays later ones share where they can.
    model: Plan

    def fits(self, message: bytes) -> bool:
        return np.frombuffer(message, np.uint8)[self.frame].tobytes() == self.framing

    def keys(self, messages: Messages) -> list[tuple["_Shape", int]]:
        # Python's hash is SipHash under a random key, so no sender can aim at another's. It also keeps the interpreter.
        return [(self, hash(blanked.tobytes())) for blanked in messages & self.mask]

    def key(self, message: bytes) -> tuple["_Shape", int]:
        return self.keys(np.frombuffer(message, np.uint8)[None])[0]

    def gather(self, message: bytes, points: Integers) -> tuple[Integers, Floats]:
        return self._numbers(np.ndarray((len(message) - 7,), "<i8", message, strides=(1,)), points)

    def gather_all(self, messages: Messages, points: Integers) -> tuple[Integers, Floats]:
        return self._numbers(sliding_window_view(messages, 8, axis=1).view("<i8")[..., 0], points)

    def _numbers(self, words: Integers, points: Integers) -> tuple[Integers, Floats]:
        """`words` has the 64-bit number that starts at each byte."""
        values = words[..., self.value_offsets[points]]
        return words[..., self.time_offsets[points]], np.where(self.is_double[points], values.view("<f8"), values)


class LayoutCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._shapes: dict[int, list[_Shape]] = {}
        self._shape_bytes = 0
        self._plans: OrderedDict[tuple[_Shape, int], Plan] = OrderedDict()
        self.hits = 0
        # dcgm-exporter's points have no cached layout, since their meaning depends on earlier ones.
        self.exporters = PreviousScrapes()

    def lookup(self, message: bytes) -> tuple[Plan, Integers, Floats] | None:
        """`message` is one serialised ResourceMetrics."""
        with self._lock:
            for shape in self._shapes.get(len(message), ()):
                key = shape.key(message)
                if plan := self._plans.get(key):
                    self._plans.move_to_end(key)
                    self.hits += 1
                    return plan, *shape.gather(message, plan.points)
        return None

    def lookup_all(self, messages: Messages) -> list[tuple[list[int], list[Plan], Integers, Floats]]:
        """The known ones, in groups whose plans differ only in names. Each has its rows, plans, times and values."""
        groups, unknown = [], list(range(len(messages)))

        def only(rows: list[int]) -> Messages:
            return messages if len(rows) == len(messages) else messages[rows]

        with self._lock:
            for shape in self._shapes.get(messages.shape[1], ()):
                known = {}
                for row, key in zip(unknown, shape.keys(only(unknown)), strict=True):
                    if (plan := self._plans.get(key)) and plan.points is shape.model.points:
                        self._plans.move_to_end(key)
                        known[row] = plan
                if rows := list(known):
                    groups.append((rows, list(known.values()), *shape.gather_all(only(rows), shape.model.points)))
                    self.hits += len(rows)
                if not (unknown := [row for row in unknown if row not in known]):
                    break
        return groups

    def learn(self, message: bytes, plan: Plan) -> tuple[Integers, Floats] | None:
        """Returns the times and values of the plan's points, where it can be cached."""
        if len(message) > MAX_MESSAGE_BYTES or not len(plan.points):
            return None
        with self._lock:
            same = next((shape for shape in self._shapes.get(len(message), ()) if shape.fits(message)), None)
        try:
            shape = same or _shape_of(message, plan)
        except Irregular:
            return None
        _share_arrays(plan, shape.model)
        with self._lock:
            if self._shape_bytes > MAX_SHAPE_BYTES:
                self._shapes, self._shape_bytes = {}, 0
                self._plans.clear()
            known = self._shapes.setdefault(len(message), [])
            if shape not in known:
                known[:] = [shape, *known[: MAX_SHAPES_PER_LENGTH - 1]]
                self._shape_bytes += 3 * len(message)
            self._plans[shape.key(message)] = plan
            if len(self._plans) > MAX_PLANS:
                self._plans.popitem(last=False)
        return shape.gather(message, plan.points)


def _share_arrays(plan: Plan, model: Plan) -> None:
    deciding = ("points", "component_index", "metrics")
    if all(np.array_equal(getattr(plan, name), getattr(model, name)) for name in deciding):
        for name in (*deciding, "columns", "bounds"):
            setattr(plan, name, getattr(model, name))


def _shape_of(message: bytes, plan: Plan) -> _Shape:
    walk, blanked, times, values, is_double = _Walk(message), [], [], [], []
    for start, end in walk.points():
        numbers = [(number, at) for number, wire_type, at, _ in walk.fields(start, end) if wire_type == FIXED64]
        time = [at for number, at in numbers if number == _TIME]
        value = [(number, at) for number, at in numbers if number in (_AS_DOUBLE, _AS_INT)]
        if len(time) != 1 or len(value) != 1:
            raise Irregular
        times.append(time[0])
        values.append(value[0][1])
        is_double.append(value[0][0] == _AS_DOUBLE)
        blanked += [at for number, at in numbers if number in (_START_TIME, _TIME, _AS_DOUBLE, _AS_INT)]
    mask, frame = np.full(len(message), 0xFF, np.uint8), np.array(walk.looked_at, np.int32)
    mask[np.add.outer(blanked, np.arange(8))] = 0
    framing = np.frombuffer(message, np.uint8)[frame].tobytes()
    return _Shape(
        mask, np.array(times, np.int64), np.array(values, np.int64), np.array(is_double), frame, framing, plan
    )


class _Walk:
    """Notes the bytes that decide its way. Any message with those same bytes has its numbers in the same places."""

    def __init__(self, message: bytes) -> None:
        self._message, self.looked_at = message, list[int]()

    def fields(self, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        for number, wire_type, first, last in fields(self._message, position, end):
            self.looked_at += range(position, last if wire_type == VARINT else first)
            position = last
            yield number, wire_type, first, last

    def points(self) -> Iterator[tuple[int, int]]:
        """The gauge and sum points, in the order that `plans.number_points` gives them."""
        for scope in self._children(0, len(self._message), _SCOPE_METRICS):
            for metric in self._children(*scope, _METRICS):
                data = [field for field in self.fields(*metric) if field[0] in (_GAUGE, _SUM, *_OTHER_DATA)]
                if len(data) > 1:
                    raise Irregular
                for number, wire_type, start, end in data:
                    if number in (_GAUGE, _SUM) and wire_type == BYTES:
                        yield from self._children(start, end, _DATA_POINTS)

    def _children(self, start: int, end: int, wanted: int) -> Iterator[tuple[int, int]]:
        return ((first, last) for *kind, first, last in self.fields(start, end) if kind == [wanted, BYTES])
