"""Finds the lines that report an error by their form alone, whatever the error means."""

import re

from fleetview_core.parsers.paste.lines import MAX_QUOTE_LENGTH, Lines

MOST_KEPT = 200

_ERROR = re.compile(
    # An exception, as Python, C++, Java and Rust print one.
    r"(?<![\w.])[\w.]{0,80}(Error|Exception|Fault|Timeout|Failure)(: \S|$)|terminate called|what\(\): |panicked at"
    # A log line's level, in words or as glog's letter.
    r"|\b(ERROR|FATAL|CRITICAL|PANIC|FAILED|NCCL WARN)\b|^\W?[EF]\d{4} \d\d:|\d: [EF] \S+:\d+\]|\[[EF]\d* "
    r"|(?i:\b(error|fatal|panic)( \w+)?: \S|\berror \d|\bfailed (with|to)\b|\bassertion\b.{0,200}\bfailed)"
    # A process that died.
    r"|(?i:segmentation fault|segfault at|bus error|core dumped|illegal instruction|floating point exception"
    r"|oom-?kill|killed by signal|(exit ?code|exit status|exited with( code| status)?)\W{1,5}[1-9]|timed out)"
    r"|\b(Killed|Aborted)\b|\bSIG(SEGV|ABRT|KILL|BUS|ILL|FPE)\b|CrashLoopBackOff|\bCANCELLED AT\b"
)
_HARMLESS = re.compile(
    # Source code in a traceback or a script, and the fields of nvidia-smi, lspci and collect_env.
    r"^\s*(except|raise|assert|if|elif|catch|class|from|import|return|throw|#)\b|^\s*(\||<)|\S  +: "
    r"|^\s*(ECC Errors|(Unc|C)orrectable Error)\s*$|^Vulnerability "
    # TensorFlow prints these at every start.
    r"|Unable to register cu\w+ factory|computation placer already registered|before absl::InitializeLog"
    # A warning says of itself that the program goes on.
    r"|\w+Warning: |^\W?W\d{4} \d\d:|\d: [WI] \S+:\d+\]|\[W\d* |\b(WARNING|INFO|DEBUG)\b"
)
_TRACEBACK = "Traceback (most recent call last)"


def find(lines: Lines) -> list[str]:
    """In their order, each once."""
    found: dict[str, None] = {}
    unfinished = None
    for line in lines.lines:
        if _TRACEBACK in line:
            unfinished = line
        elif _ERROR.search(line) and not _HARMLESS.search(line):
            found[line.strip()[:MAX_QUOTE_LENGTH]], unfinished = None, None
    # The paste may end before the exception does, or its class have any name.
    return [*found, *([unfinished.strip()[:MAX_QUOTE_LENGTH]] if unfinished else [])][-MOST_KEPT:]
