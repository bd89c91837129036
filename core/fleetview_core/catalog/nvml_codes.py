"""What the coded metrics' numbers mean. The NVML worker imports this, so it needs only the standard library."""

from collections.abc import Mapping
from enum import IntEnum


class NvmlError(IntEnum):
    """The NVML return codes that fleetview tells apart."""

    NONE = 0
    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_POWER = 8
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    IRQ_ISSUE = 11
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    CORRUPTED_INFOROM = 14
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    GPU_NOT_FOUND = 28
    UNKNOWN = 999


class DriverState(IntEnum):
    """The value of the agent's heartbeat."""

    OK = 0
    # Asked, with no answer yet and the deadline not yet passed.
    WAITING = 1
    NOT_LOADED = 2
    MISMATCH = 3
    HUNG = 4
    # The agent cannot reach a driver that may be fine: no permission, or no library in its container.
    UNOBSERVABLE = 5
    # An operator has had the agent let go of the driver.
    PAUSED = 6

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Recovery(IntEnum):
    """The recovery that the driver asks for, in NVML's recovery action field and in Xid 154."""

    NONE = 0
    GPU_RESET = 1
    NODE_REBOOT = 2
    DRAIN_P2P = 3
    DRAIN_AND_RESET = 4
    RECOVER_IMEX = 5
    BUS_RESET = 6
    SYSTEM_REBOOT = 7


class FabricState(IntEnum):
    NOT_STARTED = 1
    IN_PROGRESS = 2
    COMPLETED = 3


class FabricHealth(IntEnum):
    HEALTHY = 1
    UNHEALTHY = 2
    LIMITED = 3


CLOCK_REASONS = {
    "idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clock": 0x100,
}
HW_THERMAL = CLOCK_REASONS["hw_thermal_slowdown"]
SW_THERMAL = CLOCK_REASONS["sw_thermal_slowdown"]
HW_POWER_BRAKE = CLOCK_REASONS["hw_power_brake_slowdown"]
HW_SLOWDOWN_BITS = CLOCK_REASONS["hw_slowdown"] | HW_THERMAL | HW_POWER_BRAKE

# From P8 on a GPU saves power, and some narrow their PCIe link to do so.
POWER_SAVING_STATE = 8

PROHIBITED_MODE = 2

# Why a metric has no value.
UNSUPPORTED = "unsupported"
FAILED = "failed"


def slowdown_in_words(reasons: int, values: Mapping[str, int]) -> str:
    """`values` are those of a reading that was taken during it."""
    named = (("thermal protection", HW_THERMAL), ("the power supply's power brake", HW_POWER_BRAKE))
    told = " and ".join(words for words, bit in named if reasons & bit) or "the hardware, which gives no reason"
    shown = (("temperature", "at {:,} °C"), ("sm_clock", "with the SM clock at {:,} MHz"))
    return ", ".join([f"Slowed by {told}", *(text.format(values[key]) for key, text in shown if key in values)])
