"""Which state a GPU is in, given what is known of it. The timeline and the present both follow this one order."""

from enum import Enum, auto

from fleetview_core.schemas import GpuState


class Condition(Enum):
    IN_MAINTENANCE = auto()
    NOT_REPORTING = auto()
    # It has a critical incident, or CUDA fails on it.
    FAULTY = auto()
    CUDA_UNKNOWN = auto()
    ANSWERS = auto()


# The first that holds decides. What cannot be observed is unknown: never available, and never broken.
STATES: dict[Condition, GpuState] = {
    Condition.IN_MAINTENANCE: "maintenance",
    Condition.NOT_REPORTING: "unknown",
    Condition.FAULTY: "unavailable",
    Condition.CUDA_UNKNOWN: "unknown",
    Condition.ANSWERS: "available",
}
OTHERWISE: GpuState = "unknown"
