"""The route of `fleetview notify test`."""

import asyncio

from aiohttp import web

from fleetview_collector.alerting.notifier import Notifier
from fleetview_collector.api.http import Refusal, json_response
from fleetview_collector.api.routes import Route, Routes, post
from fleetview_collector.store.store import Store
from fleetview_core.config.token_files import Role
from fleetview_core.util.errors import FleetviewError, suggestion


class NotifyRoutes(Routes):
    def __init__(self, store: Store, notifier: Notifier) -> None:
        super().__init__(store)
        self._notifier = notifier

    def table(self) -> list[Route]:
        return [post("/api/v1/notify/test", self._test, Role.OPERATOR)]

    async def _test(self, request: web.Request) -> web.Response:
        if not (tests := self._notifier.tests):
            raise FleetviewError(
                "The collector has no destinations. Add a [notify.NAME] table to its settings, and restart it."
            )
        names, wanted = [name for name, _, _ in tests], request.query.get("name")
        if wanted is not None and wanted not in names:
            hint = suggestion(wanted, names) or f" There are: {', '.join(names)}."
            raise Refusal(404, f"No destination is named {wanted[:80]!r}.{hint}")
        chosen = [one for one in tests if wanted in (None, one[0])]
        errors, warnings = await asyncio.gather(*(test() for _, _, test in chosen)), self._notifier.empty_pools()
        return json_response(
            [
                {"name": name, "kind": kind, "ok": error is None, "error": error, "warning": warnings.get(name)}
                for (name, kind, _), error in zip(chosen, errors, strict=True)
            ]
        )
