"""nvidia-smi's field names and values, in any of its outputs, to readings and configuration."""

import functools
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetview_core.catalog import metrics
from fleetview_core.catalog.metrics import GPU_METRICS, Metric
from fleetview_core.catalog.nvml_codes import (
    CLOCK_REASONS,
    FAILED,
    UNSUPPORTED,
    FabricHealth,
    FabricState,
    NvmlError,
    Recovery,
)
from fleetview_core.model.facts import Gpu
from fleetview_core.util import pci

LOST = "lost"
# No title or value is longer, and some patterns here take quadratic time.
MAX_CELL_LENGTH = 200

# Stored units in one of each unit that a header or value may name. The first is what nvidia-smi uses.
_SCALES: dict[metrics.Unit, dict[str, float]] = {
    metrics.BYTES: {
        "mib": 2**20,
        "mb": 2**20,
        "gib": 2**30,
        "gb": 2**30,
        "kib": 2**10,
        "kb": 2**10,
        "b": 1,
        "bytes": 1,
    },
    metrics.MILLIWATTS: {"w": 1000, "watt": 1000, "watts": 1000, "mw": 1, "kw": 10**6},
    metrics.MILLIJOULES: {"mj": 1, "j": 1000, "joules": 1000, "kj": 10**6, "wh": 3.6e6, "kwh": 3.6e9},
    metrics.MEGAHERTZ: {"mhz": 1, "ghz": 1000},
    metrics.CELSIUS: {"c": 1, "degc": 1, "celsius": 1},
    metrics.PERCENT: {"%": 1, "pct": 1, "percent": 1, "perc": 1},
}
UNIT_NAMES = {name for scales in _SCALES.values() for name in scales}

_FLAGS = {"yes": 1, "no": 0, "true": 1, "false": 0, "enabled": 1, "disabled": 0}
_WORDS: dict[str, Mapping[str, int]] = {
    "fabric_state": {state.name.lower(): state for state in FabricState},
    "fabric_health": {"healthy": 1, "unhealthy": 2, "limited_capacity": FabricHealth.LIMITED},
    "compute_mode": {"default": 0, "exclusive_thread": 1, "prohibited": 2, "exclusive_process": 3},
    "fabric_status": {"success": 0},
    "recovery_action": {action.name.lower(): action for action in Recovery}
    | {"reset": Recovery.GPU_RESET, "reboot": Recovery.NODE_REBOOT, "os_reboot": Recovery.NODE_REBOOT},
}
_NO_VALUE = re.compile(r"|-+|n/?a|#n/a|nan|null|none|.*(not supported|deprecated).*")
_NUMBER = re.compile(r"([-+]?\d[\d., ']*?(?:e[-+]?\d{1,2})?) ?°?([a-z%]*)")

_IDENTITY = {
    "uuid": "gpu_uuid uuid",
    "model": "product_name gpu_name gpu_model model_name device_name gpu_type name model",
    "pci": "pci_bus_id bus_id gpu_bus_id pci",
    "index": "index gpu_index gpu_id gpu_idx gpu idx device_id device",
    "serial": "serial_number serial gpu_serial",
}
_GPU_CONFIG = {
    "gpu.vbios": "vbios_version",
    "gpu.gsp_firmware": "gsp_firmware_version",
    "gpu.compute_capability": "compute_cap",
    "gpu.persistence_mode": "persistence_mode",
    "gpu.compute_mode": "compute_mode",
    "gpu.ecc_mode": "ecc_mode_current ecc_mode/current current_ecc",
    "gpu.ecc_mode_pending": "ecc_mode_pending ecc_mode/pending pending_ecc",
    "gpu.mig_mode": "mig_mode_current mig_mode/current current_mig",
    "gpu.mig_mode_pending": "mig_mode_pending mig_mode/pending pending_mig",
}
_HOST_CONFIG = {
    "driver.version": "kmd_version driver_version",
    "cuda.version": "cuda_umd_version cuda_version",
    "gpu.count": "attached_gpus",
}
_CLOCK_REASON = re.compile(
    rf"(?:clocks_(?:event|throttle)_reasons?_)?(?:gpu_)?({'|'.join(CLOCK_REASONS)})(?:s?_setting)?"
)


@functools.lru_cache(maxsize=4096)
def field_name(text: str) -> str:
    """`GPU Current Temp`, `gpu.current.temp` and `gpu_current_temp` are one name."""
    return re.sub(r"[^a-z0-9/]+", "_", text.lower()).strip("_")


ALIASES = {metric: [field_name(alias) for alias in metric.aliases.split()] for metric in GPU_METRICS}
METRIC_BY_ALIAS = {alias: metric for metric, aliases in ALIASES.items() for alias in aliases}
IDENTITY_NAMES = {name for names in _IDENTITY.values() for name in names.split()}
# Those that tell one of a host's GPUs from the others.
POSITION_NAMES = {name for part in ("uuid", "pci", "index") for name in _IDENTITY[part].split()}
CONFIG_NAMES = {name for table in (_GPU_CONFIG, _HOST_CONFIG) for names in table.values() for name in names.split()}


def is_clock_reason(name: str) -> bool:
    return bool(_CLOCK_REASON.fullmatch(name))


@dataclass
class Values:
    values: dict[str, int] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)


class FieldParser:
    """Reads rows that share their field names."""

    def __init__(self, names: Mapping[str, str], units: Mapping[str, str] | None = None, decimal: str = ".") -> None:
        self._units, self._decimal = units or {}, decimal
        self._sources = [(metric, alias) for metric, aliases in ALIASES.items() for alias in aliases if alias in names]
        self._reasons = [(name, CLOCK_REASONS[found[1]]) for name in names if (found := _CLOCK_REASON.fullmatch(name))]

    def read(self, fields: Mapping[str, str]) -> Values:
        result = Values()
        values, missing = result.values, result.missing
        for metric, alias in self._sources:
            # A log may hold only some parts of an error count, and none of them may be lost.
            if metric.key not in values or metric.unit == metrics.ERRORS:
                value = parse_value(metric, fields[alias], self._units.get(alias, ""), self._decimal)
                if isinstance(value, int):
                    values[metric.key] = max(value, values.get(metric.key, value))
                    missing.pop(metric.key, None)
                elif metric.key not in values:
                    missing.setdefault(metric.key, value)
        states = [(bit, fields[name].lower()) for name, bit in self._reasons]
        if "clock_reasons" not in values and any(state.endswith("active") for _, state in states):
            values["clock_reasons"] = sum({bit for bit, state in states if state == "active"})
            missing.pop("clock_reasons", None)
        if "recovery_action" not in values:
            for name, action in (("drain_and_reset_recommended", 4), ("reset_required", 1)):
                if fields.get(name, "").lower() == "yes":
                    values["recovery_action"] = action
        for reason, code in ((LOST, NvmlError.GPU_IS_LOST), ("reset", NvmlError.RESET_REQUIRED)):
            if reason in missing.values():
                values["nvml_error"] = int(code)
                missing.update({key: FAILED for key, why in missing.items() if why == reason})
        return result


@functools.lru_cache(maxsize=65536)
def parse_value(metric: Metric, text: str, unit: str = "", decimal: str = ".") -> int | str:
    """The value in stored units, or the reason that there is none."""
    if len(text) > MAX_CELL_LENGTH:
        return FAILED
    text = unicodedata.normalize("NFKC", text).strip().strip("[]").lower()
    words = _WORDS.get(metric.key, _FLAGS if metric.unit == metrics.NUMBER else {})
    if (word := field_name(text)) in words:
        return int(words[word])
    if "gpu is lost" in text:
        return LOST
    if "requires reset" in text:
        return "reset"
    if _NO_VALUE.fullmatch(text):
        return UNSUPPORTED
    if re.fullmatch(r"0x[0-9a-f]{1,16}", text):
        return int(text, 16) if int(text, 16) < 2**53 else FAILED
    number = _NUMBER.fullmatch(text.removeprefix("p") if metric.key == "performance_state" else text)
    if not number:
        return int(NvmlError.UNKNOWN) if metric.key == "fabric_status" and "permission" not in text else FAILED
    scales = _SCALES.get(metric.unit, {"": 1, "x": 1})
    scale = scales.get(number[2] or unit or next(iter(scales)))
    amount = _amount(number[1], decimal)
    return FAILED if scale is None or amount is None or abs(amount * scale) >= 2**53 else round(amount * scale)


def _amount(digits: str, decimal: str) -> float | None:
    digits = digits.replace(" ", "").replace("'", "")
    grouping = "," if decimal == "." else "."
    if re.fullmatch(rf"[-+]?\d{{1,3}}(\{grouping}\d{{3}})+(\{decimal}\d+)?", digits):
        digits = digits.replace(grouping, "")
    try:
        return float(digits.replace(",", "."))
    except ValueError:
        return None


def identity(fields: Mapping[str, str], at: int) -> Gpu:
    found = {part: _first(fields, names) for part, names in _IDENTITY.items()}
    label = found["index"] or ""
    index = re.fullmatch(r"(?:gpu|cuda)?[ :_-]?(\d{1,4})(?:[.,]0+)?", label, re.IGNORECASE)
    return Gpu(
        found["uuid"] or label,
        found["model"],
        pci.normalise(found["pci"] or label),
        int(index[1]) if index else None,
        found["serial"],
        at,
    )


def gpu_config(fields: Mapping[str, str], values: Mapping[str, int]) -> dict[str, str]:
    config = {key: value for key, names in _GPU_CONFIG.items() if (value := _first(fields, names))}
    config.update({key: field_name(value).replace("_", "-") for key, value in config.items() if "_mode" in key})
    if "power_limit" in values:
        config["gpu.power_limit"] = f"{values['power_limit'] / 1000:g}"
    return config


def host_config(fields: Mapping[str, str]) -> dict[str, str]:
    found = {key: _first(fields, names) for key, names in _HOST_CONFIG.items()}
    return {key: number[0] for key, value in found.items() if value and (number := re.match(r"\d[\d.]*", value))}


def _first(fields: Mapping[str, str], names: str) -> str | None:
    for name in names.split():
        value = fields.get(name, "").strip()
        if value and not re.fullmatch(r"(?i)\[.*\]|n/a|.*(unknown error|is lost|requires reset|not supported)", value):
            return value[:200]
    return None
