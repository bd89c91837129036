"""Lines of the Prometheus text format that dcgm-exporter writes. One bad line costs that line alone."""

import functools
import math
import re

from fleetview_core.parsers.dcgm import values
from fleetview_core.parsers.dcgm.values import Labels, Sample
from fleetview_core.util.times import SECOND

MAX_LINE_LENGTH = 8192

# In front may be a mail's quoting, or pdsh's host name.
_START = re.compile(r"[\s>]*(?:[\w.-]+: +)?(DCGM_FI_\w+)\s*\{")
# Not prometheus-client's parser, which never returns from some torn lines.
_LABEL = re.compile(r'\s*+([\w.]++)\s*+=\s*+"((?:[^"\\]|\\.)*+)"\s*+(?:,|$)')
_LABELS = re.compile(rf"(?:{_LABEL.pattern})*\s*")
_NUMBERS = re.compile(r"\s*(\S+)(?:\s+(\d[\d.e+]*))?\s*(?:#.*)?")
# The format counts milliseconds, and OpenMetrics seconds.
_FEWEST_MILLISECONDS = 1e11


def sample_of(line: str) -> Sample | None:
    """Its time is 0 where the line has none. None for a line of no interest; ValueError for a damaged one."""
    start = _START.match(line)
    if not start or not (field := values.field_of(start[1])):
        return None
    labels, brace, rest = line[start.end() :].rpartition("}")
    if len(line) > MAX_LINE_LENGTH or not brace or not (numbers := _NUMBERS.fullmatch(rest)):
        raise ValueError(line)
    stamp = float(numbers[2] or 0)
    if not math.isfinite(stamp) or stamp > 100 * _FEWEST_MILLISECONDS or 0 < stamp < 1e9:
        raise ValueError(line)
    at = round(stamp * (SECOND if stamp < _FEWEST_MILLISECONDS else 1000))
    return Sample(field, _labels(labels), float(numbers[1]), at)


# Each GPU's labels come again on every line, and parsing them is most of the work.
@functools.lru_cache(maxsize=8192)
def _labels(text: str) -> Labels:
    if not _LABELS.fullmatch(text):
        raise ValueError(text)
    return {
        name: re.sub(r'\\([n"\\])', lambda escape: escape[1].replace("n", "\n"), value)
        for name, value in _LABEL.findall(text)
    }
