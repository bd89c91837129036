"""The dead man's switch: calls a URL for as long as the collector could raise an alarm itself."""

import asyncio
from collections.abc import Awaitable, Callable

from fleetview_collector.alerting.endpoints import Endpoint
from fleetview_collector.model.health import Health
from fleetview_collector.model.messages import NotSent


class Heartbeat:
    def __init__(
        self, endpoint: Endpoint, seconds: float, health: Health, obstacle: Callable[[], Awaitable[str | None]]
    ) -> None:
        """`obstacle` says what would keep the collector from raising an alarm."""
        self._endpoint, self._seconds, self._health, self._obstacle = endpoint, seconds, health, obstacle

    async def run_forever(self) -> None:
        while True:
            self._health.report("heartbeat", await self._beat())
            await asyncio.sleep(self._seconds)

    async def test(self) -> str | None:
        try:
            await self._endpoint.call()
        except NotSent as refusal:
            return str(refusal)
        return None

    async def _beat(self) -> str | None:
        if obstacle := await self._obstacle():
            return f"The heartbeat is held back, because {obstacle}"
        failure = await self.test()
        return failure and f"The heartbeat does not get through: {failure}"
