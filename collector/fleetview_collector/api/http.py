"""What every route shares: who may call it, how bodies are read, and how errors are answered."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

import msgspec
from aiohttp import web
from aiohttp.typedefs import Middleware
from google.rpc.status_pb2 import Status  # type: ignore[import-untyped]

from fleetview_collector.api.tokens import Bearer, Tokens
from fleetview_collector.ingest.queue import Busy, NotStored
from fleetview_collector.model.clock import Clock
from fleetview_collector.model.refusals import Refusals
from fleetview_core.config.token_files import Role
from fleetview_core.model import wire
from fleetview_core.util.errors import FleetviewError

# The same interface at twice the speed. Its own type stubs are wrong about `error`.
if TYPE_CHECKING:
    import zlib
else:
    from zlib_ng import zlib_ng as zlib

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 64 * 2**20
BODY_SECONDS = 60
# Bodies that are still arriving share this much memory. A small one, such as a host's present reading, never waits.
ARRIVING_BYTES, SMALL_BODY_BYTES = 2 * MAX_BODY_BYTES, 128 * 1024
JSON = "application/json"
BEARER = web.RequestKey("bearer", Bearer)

_RPC_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 405: 12, 413: 8, 415: 3, 429: 8, 500: 13, 503: 14}
_WINDOW_BITS = {"gzip": 31, "x-gzip": 31, "deflate": 15}

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Arrivals:
    def __init__(self) -> None:
        self._held = 0

    async def read(self, request: web.Request) -> bytes:
        """Stops as soon as it is past the limit."""
        body = bytearray()
        try:
            while len(body) <= MAX_BODY_BYTES and (chunk := await request.content.readany()):
                body += chunk
                self._held += len(chunk)
                if self._held > ARRIVING_BYTES and len(body) > SMALL_BODY_BYTES:
                    raise Busy
            return bytes(body)
        finally:
            self._held -= len(body)
            # A traceback may keep this frame.
            body.clear()


_ARRIVALS = web.RequestKey("arrivals", _Arrivals)


def json_response(content: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(content), content_type=JSON)


def guard(tokens: Tokens, roles: Mapping[Handler, Role | None], refusals: Refusals, clock: Clock) -> Middleware:
    """`roles` has the role that each handler needs. One that is not in it is for operators alone."""
    arrivals = _Arrivals()

    def refuse(request: web.Request, status: int, message: str) -> web.Response:
        if request.path in (wire.METRICS_PATH, wire.LOGS_PATH) and request.method == "POST":
            refusals.note(message, [sender_of(request)], clock())
        return error_response(request, status, message)

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        request[_ARRIVALS] = arrivals
        try:
            match = request.match_info
            if needed := roles.get(match.handler, Role.OPERATOR):
                # Any valid token may learn that there is no such route.
                request[BEARER] = _authorise(request, tokens, None if match.http_exception else needed)
            return await handler(request)
        except Refusal as refusal:
            return refuse(request, refusal.status, str(refusal))
        except FleetviewError as error:
            return refuse(request, 400, str(error))
        except Busy:
            return error_response(request, 429, "The collector is behind with writing. Try again shortly.")
        except NotStored as error:
            return error_response(request, 503, f"The collector could not store this: {error}")
        except web.HTTPException as error:
            return error_response(request, error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        except ConnectionError:
            return error_response(request, 400, "The connection broke before the body ended.")
        except Exception as error:
            log.exception("%s %r failed", request.method, request.path)
            # 503, because a sender throws away what gets a 500.
            return refuse(request, 503, f"The collector failed on this request ({type(error).__name__}); see its log.")

    return middleware


def sender_of(request: web.Request) -> str:
    """For a request whose content does not say."""
    return (BEARER in request and request[BEARER].host) or request.remote or "an unknown address"


async def read_body(request: web.Request) -> bytes:
    """Decompressed, and within the limit both before and after."""
    too_large = Refusal(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
    encoding = request.headers.get("Content-Encoding", "").strip().lower() or "identity"
    if encoding != "identity" and encoding not in _WINDOW_BITS:
        raise Refusal(415, f"Content-Encoding {encoding[:40]} is not supported. Use gzip.")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    try:
        if request.content.is_eof():
            body = request.content.read_nowait()
        else:
            async with asyncio.timeout(BODY_SECONDS):
                body = await request[_ARRIVALS].read(request)
    except TimeoutError:
        raise Refusal(503, f"The body took longer than {BODY_SECONDS} s to arrive.") from None
    if len(body) > MAX_BODY_BYTES:
        raise too_large
    if encoding == "identity":
        return body
    members, room = list[bytes](), MAX_BODY_BYTES
    try:
        # gzip allows several members, one after another.
        for _ in range(1000):
            if not body:
                return b"".join(members)
            inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
            members.append(inflater.decompress(body, room + 1))
            if (room := room - len(members[-1])) < 0:
                raise too_large
            if not inflater.eof:
                raise zlib.error("it is cut short")
            body = inflater.unused_data
        raise zlib.error("it has too many members")
    except zlib.error as error:
        raise Refusal(400, f"The body is not valid {encoding}: {error}") from None


def _authorise(request: web.Request, tokens: Tokens, needed: Role | None) -> Bearer:
    bearer = tokens.bearer(request.headers.get("Authorization", ""))
    if bearer is None:
        raise Refusal(401, "The token is missing or wrong.")
    if needed and bearer.role not in (needed, Role.OPERATOR):
        raise Refusal(403, f"This needs the {needed} token, and the {bearer.role} token was given.")
    return bearer


def error_response(request: web.BaseRequest, status: int, message: str) -> web.Response:
    """A google.rpc.Status, in the request's own type."""
    code, message = _RPC_CODES.get(status, 2), message.encode(errors="replace").decode()
    headers = {429: {"Retry-After": "5"}, 503: {"Retry-After": "5"}, 401: {"WWW-Authenticate": "Bearer"}}.get(status)
    if request.path.startswith("/v1/") and request.content_type != JSON:
        body, content_type = Status(code=code, message=message).SerializeToString(), wire.PROTOBUF
    else:
        body, content_type = msgspec.json.encode({"code": code, "message": message}), JSON
    return web.Response(status=status, body=body, content_type=content_type, headers=headers)
