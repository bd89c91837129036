"""The collector's wall clock, which tests replace. Pauses and deadlines use the monotonic clock instead."""

from collections.abc import Callable

from fleetview_core.util.times import Micros

Clock = Callable[[], Micros]
