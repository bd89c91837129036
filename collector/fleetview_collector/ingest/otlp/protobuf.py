"""Just enough of protobuf's wire format to find where fields lie."""

from collections.abc import Iterator
from itertools import islice

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
MAX_RESOURCES = 100_000
# What the OpenTelemetry Collector allows a whole request. Decoded, empty parts take 30 times their size.
MAX_RESOURCE_BYTES = 20 * 2**20


class Irregular(Exception):
    """Not in the plain form that encoders write. The protobuf library decides whether it is valid."""


class TooMany(Exception):
    """Says of what. A small body of empty parts would take gigabytes to decode."""


def resources(body: bytes) -> list[tuple[int, int]] | None:
    """Where each of a request's resources starts and ends. None if it is irregular."""
    try:
        parts = list(islice(fields(body, 0, len(body)), MAX_RESOURCES + 1))
        check_resources(len(parts))
        found = [part[2:] for part in parts] if all(part[:2] == (1, BYTES) for part in parts) else None
    except Irregular:
        found = None
    if len(body) > MAX_RESOURCE_BYTES and any(
        end - start > MAX_RESOURCE_BYTES for start, end in found or [(0, len(body))]
    ):
        raise TooMany(f"{MAX_RESOURCE_BYTES >> 20} MiB in one resource")
    return found


def only_resource(body: bytes) -> int | None:
    """Where it starts, in a request of just one."""
    try:
        number, wire_type, start, end = next(fields(body, 0, len(body)), (0, 0, 0, 0))
    except Irregular:
        return None
    return start if (number, wire_type, end) == (1, BYTES, len(body)) else None


def check_resources(count: int) -> None:
    if count > MAX_RESOURCES:
        raise TooMany(f"{MAX_RESOURCES:,} resources")


def fields(data: bytes, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number and wire type, and where its content starts and ends."""
    while position < end:
        tag = data[position]
        if tag > 0x7F or tag < 8:
            raise Irregular
        start, wire_type = position + 1, tag & 7
        if wire_type == BYTES:
            length, start = _varint(data, start, end)
            position = start + length
        elif wire_type == VARINT:
            _, position = _varint(data, start, end)
        elif wire_type in (FIXED64, FIXED32):
            position = start + (8 if wire_type == FIXED64 else 4)
        else:
            raise Irregular
        if position > end:
            raise Irregular
        yield tag >> 3, wire_type, start, position


def _varint(data: bytes, position: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : min(end, position + 4)]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise Irregular
