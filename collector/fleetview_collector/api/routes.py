"""What the JSON routes share: their parameters, and reading the store off the event loop."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar, get_args

import msgspec
from aiohttp import web
from duckdb import DuckDBPyConnection as Cursor

from fleetview_collector.api.http import Refusal, read_body
from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.queries.listings import Selection
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.samples.sealed import SetAside
from fleetview_collector.store.state.registry import Host
from fleetview_core.client.collector import PAGE_SIZE
from fleetview_core.schemas import filters
from fleetview_core.util import hostlists, times
from fleetview_core.util.errors import FleetviewError, suggestion

DEFAULT_PAGE_SIZE = 1000

Result = TypeVar("Result")


class Routes:
    def __init__(self, database: Database, pipeline: Pipeline) -> None:
        self._database, self._pipeline, self._bench = database, pipeline, pipeline.bench
        self._registry = pipeline.registry

    def table(self) -> list[web.RouteDef]:
        raise NotImplementedError

    def _known_host(self, name: str) -> Host:
        host = self._registry.hosts.get(name)
        if host is None:
            raise Refusal(404, f"No host is named {name!r}.{suggestion(name, list(self._registry.hosts))}")
        return host

    def _named_hosts(self, request: web.Request) -> list[str] | None:
        named = request.query.get("hosts")
        if named is None:
            return None
        # A host's own name need not be a valid host list.
        return [named] if named in self._registry.hosts else list(dict.fromkeys(hostlists.expand(named)))

    def _chosen_hosts(self, request: web.Request) -> list[Host]:
        hosts, names = self._registry.hosts, self._named_hosts(request)
        return list(hosts.values()) if names is None else [hosts[name] for name in names if name in hosts]

    def _selection(self, request: web.Request) -> Selection:
        now, query, limit = times.now(), request.query, number(request, "limit")
        since = times.parse_moment(query["since"], now) if "since" in query else 0
        until = times.parse_moment(query["until"], now) if "until" in query else times.FOREVER
        if since > until:
            raise FleetviewError(f"since ({times.to_iso(since)[:19]}Z) is after until ({times.to_iso(until)[:19]}Z).")
        limit = DEFAULT_PAGE_SIZE if limit is None else min(limit, PAGE_SIZE)
        terms, offset = filters.parse(query.get("filter", "")), number(request, "offset") or 0
        typed = [term for term in terms if term.words[0] not in self._registry.hosts]
        filters.check_fields(typed, any_text=request.path != "/api/v1/hosts")
        return Selection(self._named_hosts(request), since, until, offset, limit, terms, past_moment(request))

    async def _read(self, read: Callable[[Cursor], Result]) -> Result:
        def with_cursor() -> Result:
            while True:
                with contextlib.suppress(SetAside), self._database.cursor() as cursor:
                    return read(cursor)

        return await asyncio.to_thread(with_cursor)


async def body(request: web.Request, shape: type[Result]) -> Result:
    try:
        return msgspec.json.decode(await read_body(request), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FleetviewError(f"The body is not the JSON that this route takes: {error}") from None


def past_moment(request: web.Request) -> times.Micros | None:
    """The parameter `at`, unless it means now."""
    now = times.now()
    at = times.parse_moment(request.query["at"], now) if "at" in request.query else now
    if at > now + times.HOUR:
        raise FleetviewError(f"{times.to_iso(at)[:19]}Z is in the future.")
    return max(1, at) if at < now else None


def one_of(request: web.Request, name: str, literal: Any, default: str) -> Any:
    return choice(request, name, get_args(literal)) or default


def number(request: web.Request, name: str) -> int | None:
    text = request.query.get(name)
    if text is not None and not re.fullmatch(r"[0-9]{1,9}", text):
        raise FleetviewError(f"{name} must be a whole number, not {text[:40]!r}.")
    return None if text is None else int(text)


def flag(request: web.Request, name: str) -> bool:
    return request.query.get(name, "false").lower() not in ("false", "0")


def choice(request: web.Request, name: str, choices: Collection[str]) -> str | None:
    chosen = request.query.get(name)
    if chosen is not None and chosen not in choices:
        hint = suggestion(chosen, choices) or (f" It takes: {', '.join(choices)}." if len(choices) < 10 else "")
        raise FleetviewError(f"{chosen[:80]!r} is not a known {name}.{hint}")
    return chosen
