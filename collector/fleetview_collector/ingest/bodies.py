"""Decompresses a request's body, within a limit."""

from typing import TYPE_CHECKING

from fleetview_core.util.errors import FleetviewError

# The same interface at twice the speed. Its own type stubs are wrong about `error`.
if TYPE_CHECKING:
    import zlib
else:
    from zlib_ng import zlib_ng as zlib

MAX_BODY_BYTES = 64 * 2**20
IDENTITY = "identity"
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}
ENCODINGS = {IDENTITY, *_WINDOW_BITS}


class TooLarge(Exception):
    """The body is over its limit, before or after it is decompressed."""


def unpack(body: bytes, encoding: str, limit: int = MAX_BODY_BYTES) -> bytes:
    if len(body) > limit:
        raise TooLarge
    if encoding == IDENTITY:
        return body
    members = list[bytes]()
    try:
        # gzip allows several members, one after another.
        for _ in range(1000):
            if not body:
                return b"".join(members)
            inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
            members.append(inflater.decompress(body, limit + 1))
            if (limit := limit - len(members[-1])) < 0:
                raise TooLarge
            if not inflater.eof:
                raise zlib.error("it is cut short")
            body = inflater.unused_data
        raise zlib.error("it has too many members")
    except zlib.error as error:
        raise FleetviewError(f"The body is not valid {encoding}: {error}") from None
