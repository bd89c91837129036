"""`nvidia-smi -q`, as text and as XML."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import cast
from xml.etree import ElementTree

from fleetview_core.parsers.recording import Recording
from fleetview_core.parsers.smi.capture import Capture, Fields
from fleetview_core.parsers.smi.values import field_name
from fleetview_core.util import pci
from fleetview_core.util.errors import FleetviewError

_GPU_HEADING = re.compile(rf"GPU ({pci.PATTERN})")
_HOST_FIELDS = ("timestamp", "driver_version", "cuda_version", "kmd_version", "cuda_umd_version", "attached_gpus")
_END_OF_OUTPUT = re.compile(r"[#_=+$`/]|\S+@\S+[$#] ")
_MAX_XML_DEPTH = 32


def text_captures(lines: list[str]) -> list[Capture]:
    captures = [Capture()]
    gpu: Fields | None = None
    heading = ""
    for number, raw in enumerate(lines, 1):
        line = raw.strip("> \t")
        if not line or len(line) > 4200:
            continue
        label, colon, value = line.partition(":")
        if found := _GPU_HEADING.fullmatch(line):
            gpu, heading = Fields(pci_bus_id=found[1]), ""
            captures[-1].gpus.append(gpu)
        elif _END_OF_OUTPUT.match(line):
            gpu = None
            if "NVSMI LOG" in line:
                captures.append(Capture(number))
        elif colon and len(label) < 70 and field_name(label) in _HOST_FIELDS:
            # `-q --loop` prints the banner once and these before every round.
            if captures[-1].gpus:
                captures.append(Capture(number))
            captures[-1].host[field_name(label)] = value.strip()
            gpu = None
        elif gpu and colon:
            gpu.add(heading, field_name(label), value.strip())
        elif gpu:
            heading = field_name(line)
            gpu.open(heading)
    return [capture for capture in captures if any(len(gpu.complete()) > 1 for gpu in capture.gpus)]


def xml_captures(text: str, recording: Recording) -> Iterator[Capture]:
    documents, number = text.split("<nvidia_smi_log>"), 1
    for previous, document in pairwise(documents):
        number += previous.count("\n")
        body, end, _ = document.partition("</nvidia_smi_log>")
        # Parsed without its DOCTYPE, so no entity can be defined or fetched. Old drivers leave & unescaped.
        body = re.sub(r"&(?!\w+;|#\w+;)", "&amp;", body)
        capture, problem = _xml_capture(f"<nvidia_smi_log>{body}{end}")
        if problem and not capture.gpus:
            raise FleetviewError(f"its XML is cut short or damaged before the first GPU ends ({problem}).")
        if problem:
            recording.note(f"Its XML is cut short or damaged ({problem}); the GPUs before that were read.")
        capture.line_number = number
        yield capture


def _xml_capture(document: str) -> tuple[Capture, str | None]:
    capture, path = Capture(), []
    gpu = Fields()
    parser: ElementTree.XMLPullParser[ElementTree.Element] = ElementTree.XMLPullParser(("start", "end"))
    try:
        parser.feed(document)
        for event, element in cast(Iterator[tuple[str, ElementTree.Element]], parser.read_events()):
            name, value = field_name(element.tag), (element.text or "").strip()
            if event == "start":
                path.append(name)
                if len(path) > _MAX_XML_DEPTH:
                    return capture, f"nested deeper than {_MAX_XML_DEPTH}"
                if path[1:] == ["gpu"]:
                    gpu = Fields(pci_bus_id=element.get("id", ""))
                elif len(element):
                    gpu.open(name)
                continue
            path.pop()
            if len(path) == 1 and name == "gpu":
                capture.gpus.append(gpu)
            elif len(path) == 1:
                capture.host[name] = value
            elif path and not len(element):
                gpu.add(path[-1], name, value)
        parser.close()
    except ElementTree.ParseError as error:
        return capture, str(error).partition(":")[0]
    return capture, None
