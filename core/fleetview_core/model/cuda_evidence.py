"""One attempt to use CUDA, and all that is known about it. Probes and pasted text both end up as these."""

from dataclasses import dataclass, field
from enum import Enum, auto

from fleetview_core.catalog.toolkits import Version
from fleetview_core.model.software import Build


class Symptom(Enum):
    """One observation, in words that do not depend on who printed it."""

    # What the attempt came to.
    KERNEL_RAN = auto()
    CUDA_STARTS = auto()
    CUDA_UNAVAILABLE = auto()
    SOME_ERROR = auto()
    SOME_TROUBLE = auto()
    NO_DEVICE = auto()
    NO_DRIVER_FOUND = auto()
    NO_KERNEL_IMAGE = auto()
    ARCH_WARNING = auto()
    DRIVER_INSUFFICIENT = auto()
    DRIVER_TOO_OLD = auto()
    PTX_TOO_NEW = auto()
    NOT_BUILT_FOR_CUDA = auto()
    LIBRARY_CLASH = auto()
    LIBRARY_MISSING = auto()
    LIBRARY_FAILED = auto()
    STUB_LIBRARY = auto()
    OUT_OF_MEMORY = auto()
    PROGRAM_ERROR = auto()
    KERNEL_FAULT = auto()
    LAUNCH_FAILURE = auto()
    BAD_ORDINAL = auto()
    DEVICE_BUSY = auto()
    UNKNOWN_ERROR = auto()
    SYSTEM_NOT_READY = auto()
    DRIVER_COMBINATION = auto()
    COMPAT_UNSUPPORTED = auto()
    ECC_ERROR = auto()
    NVLINK_ERROR = auto()
    WRONG_RESULT = auto()
    NOT_LICENSED = auto()

    # The driver.
    NVML_WORKS = auto()
    NVML_UNKNOWN_ERROR = auto()
    NVML_MISMATCH = auto()
    NO_GPUS_LISTED = auto()
    SMI_MISSING = auto()
    DRIVER_UNREACHABLE = auto()
    MODULE_ABSENT = auto()
    MODULE_REFUSED = auto()
    DRIVER_STUCK = auto()
    UVM_ABSENT = auto()
    UVM_LOADED = auto()
    SUSPENDED = auto()
    COMPAT_LIBRARY = auto()
    FABRIC_MANAGER_DOWN = auto()
    FABRIC_MANAGER_MISMATCH = auto()
    NO_NVSWITCH = auto()
    HAS_NVSWITCH = auto()
    NOT_SET_READY = auto()

    # The GPUs.
    GPU_GONE = auto()
    GPU_NEEDS_RESET = auto()
    GSP_STUCK = auto()
    LINKS_INACTIVE = auto()
    LINK_NARROW = auto()
    SLOWED = auto()
    TOO_HOT = auto()
    MEMORY_FULL = auto()
    EXCLUSIVE_MODE = auto()
    DEFAULT_MODE = auto()
    MIG_ENABLED = auto()
    MIG_EMPTY = auto()
    JOB_WITHOUT_GPUS = auto()
    OTHER_VENDOR = auto()

    # Containers.
    IN_CONTAINER = auto()
    GPU_REQUESTED = auto()
    GPU_NOT_REQUESTED = auto()
    RUNTIME_ERROR = auto()
    RUNTIME_UNREGISTERED = auto()
    RUNTIME_REGISTERED = auto()
    HOOK_FOUND_NO_DRIVER = auto()
    DEVICE_DENIED = auto()
    WORKED_BEFORE = auto()
    RELOADED = auto()
    UNKNOWN_TO_SYSTEMD = auto()


@dataclass(frozen=True)
class GpuInfo:
    model: str | None
    capability: Version


@dataclass
class CudaEvidence:
    # The lines that show each symptom, and each of the values below under its name.
    quotes: dict[Symptom | str, list[str]] = field(default_factory=dict)
    cards: list[GpuInfo] = field(default_factory=list)
    gpu_count: int | None = None
    expected_gpus: int | None = None
    build: Build | None = None
    # The kernel module's version, and that of the host's user-space libraries.
    driver: str | None = None
    library: str | None = None
    compat_library: str | None = None
    visible_devices: str | None = None
    engine: str | None = None
    # Xids that a person or a monitor names without the driver's line, and where.
    named_xids: dict[int, str] = field(default_factory=dict)

    def add(self, key: Symptom | str, line: str) -> None:
        if line not in (lines := self.quotes.setdefault(key, [])):
            lines.append(line)

    def has(self, *symptoms: Symptom) -> bool:
        """Any of them."""
        return any(symptom in self.quotes for symptom in symptoms)

    def quoted(self, *keys: Symptom | str) -> list[str]:
        return list(dict.fromkeys(line for key in keys for line in self.quotes.get(key, [])[:3]))
