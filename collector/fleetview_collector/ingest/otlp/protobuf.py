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
    if (first := first_message(body, 0, len(body))) and first[1] == len(body) <= MAX_RESOURCE_BYTES:
        return [first]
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


def first_message(data: bytes, position: int, end: int) -> tuple[int, int] | None:
    """Where field 1 starts and ends, if it comes first and is a message."""
    if position >= end or data[position] != 1 << 3 | BYTES:
        return None
    try:
        length, start = _varint(data, position + 1, end)
    except Irregular:
        return None
    return (start, start + length) if start + length <= end else None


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
    value = shift = 0
    for byte in data[position : position + 4]:
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
        if byte < 0x80 and position <= end:
            return value, position
    raise Irregular
