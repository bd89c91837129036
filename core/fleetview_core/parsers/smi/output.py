"""Finds the runs of nvidia-smi in a file, in whichever form they were printed."""

import re

from fleetview_core.parsers.recording import Recording
from fleetview_core.parsers.smi import capture, query, table


def read(recording: Recording) -> None:
    text, lines = recording.text, recording.lines
    captures = {
        "nvidia-smi -q -x": list(query.xml_captures(text, recording)),
        "nvidia-smi -q": query.text_captures(lines) if re.search(r"GPU [0-9A-Fa-f]{4,8}:\S+[ \t]*\n", text) else [],
    }
    # The table says less than -q does about the same moment.
    if not any(captures.values()) and "NVIDIA-SMI" in text:
        captures["nvidia-smi table"] = table.table_captures(lines)
    for name, found in captures.items():
        for one in found:
            recording.found(name)
            capture.add(one, recording)
