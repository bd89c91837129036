"""One run of nvidia-smi, in whichever format, to host facts."""

import contextlib
import re
from dataclasses import dataclass, field
from typing import Any

from fleetview_core.catalog.metrics import BY_KEY
from fleetview_core.model.facts import NO_GPU, Reading, Snapshot, Topic
from fleetview_core.parsers import dates
from fleetview_core.parsers.recording import Answer, Recording, register
from fleetview_core.parsers.smi import values
from fleetview_core.util.text import counted


class Fields:
    """One GPU's fields, under `name` and `heading/name`. Indentation plays no part, since pasting loses it."""

    def __init__(self, **known: str) -> None:
        self.by_name = known
        self.processes: list[dict[str, Any]] = []
        self._counters = self._bits = ""
        self._ecc: dict[tuple[str, str], dict[str, int]] = {}

    def open(self, heading: str) -> None:
        if heading == "ecc_errors":
            # MIG instances list their own counters ahead of the GPU's.
            self._ecc.clear()
        if heading in ("single_bit", "double_bit"):
            self._bits = heading
        else:
            self._counters, self._bits = heading if heading in ("volatile", "aggregate") else "", ""

    def add(self, heading: str, name: str, value: str) -> None:
        if name in ("mig_device", "mig_devices") and value == "None":
            self.by_name["mig_instances"] = "0"
        elif name in ("pid", "process_id") and re.fullmatch(r"\d{1,9}", value):
            self.processes.append({"pid": int(value)})
        elif self.processes and name in ("name", "process_name"):
            self.processes[-1].setdefault("name", value[:200])
        elif self.processes and name in ("used_gpu_memory", "used_memory"):
            if isinstance(size := values.parse_value(BY_KEY["memory_used"], value), int):
                self.processes[-1].setdefault("memory_bytes", size)
        elif self._counters and re.fullmatch(r"\d{1,15}", value) and (name == "total" or "correctable" in name):
            kind = "uncorrected" if self._bits == "double_bit" or "uncorrectable" in name else "corrected"
            self._ecc.setdefault((kind, self._counters), {})[name] = int(value)
        else:
            self.by_name[f"{heading}/{name}"] = value
            self.by_name.setdefault(name, value)

    def complete(self) -> dict[str, str]:
        totals = {
            f"ecc_errors_{kind}_{scope}_total": str(sum(parts.values())) for (kind, scope), parts in self._ecc.items()
        }
        return self.by_name | totals


@dataclass
class Capture:
    line_number: int = 1
    host: dict[str, str] = field(default_factory=dict)
    gpus: list[Fields] = field(default_factory=list)


def add(capture: Capture, recording: Recording) -> None:
    moment = dates.parse(capture.host.get("timestamp", ""))
    at = recording.instant(moment) if moment else recording.collected or recording.undated_instant()
    facts = recording.facts()
    config = values.host_config(capture.host)
    attached = 0
    with contextlib.suppress(ValueError):
        attached = int(config.get("gpu.count", 0))
    if attached > len(capture.gpus):
        recording.note(f"It says {counted(attached, 'GPU')} are attached and describes {len(capture.gpus)}.")
    if config:
        facts.snapshots.append(Snapshot(Topic.CONFIG, NO_GPU, at, config))
    for position, gpu_fields in enumerate(capture.gpus):
        fields = gpu_fields.complete()
        # `-q` has no index, but lists GPUs in that order. Its Device and Device Id are parts of the PCI address.
        named = {name: value for name, value in fields.items() if name not in ("device", "device_id", "gpu", "index")}
        index = fields.get("table_index", str(position) if attached == len(capture.gpus) else "")
        gpu = register(facts, values.identity({**named, "index": index}, at))
        read = values.FieldParser(fields).read(fields)
        if read.values:
            facts.readings.append(Reading(gpu, at, read.values))
            recording.answers.append(Answer(capture.line_number, at, facts.host, gpu))
        bodies: dict[Topic, dict[str, Any]] = {
            Topic.CONFIG: values.gpu_config(fields, read.values),
            Topic.MISSING: read.missing,
            Topic.PROCESSES: {"list": gpu_fields.processes} if gpu_fields.processes else {},
        }
        facts.snapshots += [Snapshot(topic, gpu, at, body) for topic, body in bodies.items() if body]
