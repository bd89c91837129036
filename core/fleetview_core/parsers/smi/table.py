"""The table that plain `nvidia-smi` prints."""

import re

from fleetview_core.parsers.smi.capture import Capture, Fields
from fleetview_core.util import pci

_BANNER = re.compile(r"\| ?NVIDIA-SMI \S+ +(?:Driver|KMD) Version: (\S+)(?: +CUDA (?:UMD )?Version: (\S+))?")
_FIRST_ROW = re.compile(rf"\| *(\d+) +([^|]+?) +(On|Off|WDDM|TCC|MCDM|ERR!) *\| *({pci.PATTERN}) [^|]*\| *(\S+) *\|")
_SECOND_ROW = re.compile(
    r"\| *(\S+) +(\S+) +(\S+) +(\S+) */ *(\S+) *\| *(?:(\S+) */ *(\S+)|[^|]*?) *\| *(\S+) +([^|]+?) *\|"
)
_SECOND_ROW_FIELDS = (
    *("fan_speed", "gpu_temp", "pstate", "power_draw", "power_limit"),
    *("memory_used", "memory_total", "gpu_util", "compute_mode"),
)
_THIRD_ROW = re.compile(r"\| *\| *\| *(Enabled|Disabled) *\|")


def table_captures(lines: list[str]) -> list[Capture]:
    captures: list[Capture] = []
    gpu: Fields | None = None
    for number, raw in enumerate(lines):
        if "|" not in raw or len(raw) > 400:
            continue
        line = re.sub(r"\s+", " ", raw[raw.index("|") :])
        if found := _BANNER.match(line):
            timestamp = lines[number - 2].strip("> \t") if number >= 2 else ""
            host = {"timestamp": timestamp, "driver_version": found[1], "cuda_version": found[2] or ""}
            captures.append(Capture(number + 1, host))
            gpu = None
        elif captures and (found := _FIRST_ROW.match(line)):
            gpu = Fields(table_index=found[1], product_name=found[2], pci_bus_id=found[4])
            gpu.by_name["persistence_mode"] = {"On": "Enabled", "Off": "Disabled"}.get(found[3], "")
            if found[5].isdigit():
                gpu.by_name["ecc_errors_uncorrected_volatile_total"] = found[5]
            captures[-1].gpus.append(gpu)
        elif gpu and (found := _SECOND_ROW.match(line)):
            gpu.by_name.update(zip(_SECOND_ROW_FIELDS, found.groups(""), strict=True))
            gpu.by_name["compute_mode"] = found[9].replace("E. ", "Exclusive ")
        elif gpu and (found := _THIRD_ROW.match(line)):
            gpu.by_name["current_mig"] = found[1]
        elif captures and "No MIG devices found" in line:
            for listed in captures[-1].gpus:
                listed.by_name["mig_instances"] = "0"
        else:
            gpu = None
    return [capture for capture in captures if capture.gpus]
