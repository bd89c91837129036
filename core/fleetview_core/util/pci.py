"""PCI addresses, which the kernel, NVML and DCGM each spell differently."""

import re
from functools import lru_cache

PATTERN = r"(?:[0-9A-Fa-f]{4,8}:)?[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}(?:\.[0-7])?"

_PARTS = re.compile(r"(?:pci:)?(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.([0-7]))?")


@lru_cache(maxsize=1024)
def normalise(address: str) -> str | None:
    """The sysfs spelling, `0000:1c:00.0`; None when this is no PCI address."""
    parts = _PARTS.fullmatch(address.strip().lower())
    if not parts:
        return None
    domain, bus, device, function = parts.groups()
    return f"{int(domain or '0', 16):04x}:{bus}:{device}.{function or 0}"
