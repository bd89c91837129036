"""The registers that NVLink Xids print, decoded as NVIDIA's Xid catalogue says."""

import re

from fleetview_core.catalog.causes import Remedy

NVLINK_4, NVLINK_5 = 74, range(144, 151)

_CODE_AND_REGISTERS = re.compile(r"\): +(\d{1,5}),.*?\( *(0x[0-9a-fA-F]{1,8}(?:[, ]+0x[0-9a-fA-F]{1,8})+) *\)")
# By position in an Xid 74: the bits that need no action.
_HARMLESS_BITS = {0: 1 | 1 << 23 | 1 << 30, 4: 1 << 20 | 1 << 23 | 1 << 26 | 1 << 29}
# By unit: the status bits of a non-fatal error that ends the job all the same.
_ENDS_THE_JOB = {"RLW_REMAP": 0x3F, "RLW_SRC_TRACK": 0xC}
# The two reasons for a link going down that the catalogue says to ignore.
_HARMLESS_LINK_DOWN = (0b100110, 0b101000)


def action_for(line: str, fatal: bool | None) -> Remedy | None:
    """None where the registers add nothing to what the code and the line's own word say."""
    found = _CODE_AND_REGISTERS.search(line)
    if not found:
        return None
    code, registers = int(found[1]), [int(word, 16) for word in re.split(r"[, ]+", found[2])]
    if code == NVLINK_4:
        harmful = (value & ~_HARMLESS_BITS.get(position, 0) for position, value in enumerate(registers))
        return Remedy.NONE if any(registers) and not any(harmful) else None
    return _nvlink_5(line, registers[0], registers[1], fatal) if code in NVLINK_5 else None


def _nvlink_5(line: str, info: int, status: int, fatal: bool | None) -> Remedy | None:
    if fatal:
        return Remedy.NONE if "NETIR_LINK" in line and info >> 20 & 0x3F in _HARMLESS_LINK_DOWN else None
    if any(unit in line and status & bits for unit, bits in _ENDS_THE_JOB.items()):
        return Remedy.RESTART_JOB
    # The bit that asks for a reset moved in driver R575.
    asks_for_reset = info & 0x7FF == 0b10011000010 or info & 0xFF == 0b10000110
    return Remedy.RESET if "RLW_RXPIPE" in line and status & 0x7 and asks_for_reset else None
