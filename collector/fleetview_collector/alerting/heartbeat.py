"""The dead man's switch: calls a URL for as long as the collector could raise an alarm itself."""

import asyncio
import logging
from collections.abc import Callable

from fleetview_collector.alerting.web_senders import Endpoint
from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.model.messages import NotSent

log = logging.getLogger(__name__)

COMPLAINT = "heartbeat"


class Heartbeat:
    def __init__(
        self, endpoint: Endpoint, seconds: float, pipeline: Pipeline, obstacle: Callable[[], str | None]
    ) -> None:
        """`obstacle` says what keeps alerts from going out."""
        self._endpoint, self._seconds, self._pipeline, self._obstacle = endpoint, seconds, pipeline, obstacle

    async def run_forever(self) -> None:
        while True:
            complaint, complaints = await self._beat(), self._pipeline.complaints
            if complaint is None:
                complaints.pop(COMPLAINT, None)
            elif complaints.get(COMPLAINT) != complaint:
                log.warning("%s", complaint)
                complaints[COMPLAINT] = complaint
            await asyncio.sleep(self._seconds)

    async def test(self) -> str | None:
        try:
            await self._endpoint.call()
        except NotSent as refusal:
            return str(refusal)
        return None

    async def _beat(self) -> str | None:
        if obstacle := await self._self_alert() or self._obstacle():
            return f"The heartbeat is held back, because {obstacle}"
        failure = await self.test()
        return failure and f"The heartbeat does not get through: {failure}"

    async def _self_alert(self) -> str | None:
        pipeline = self._pipeline
        try:
            # An analysis that hangs reports no error, but it never finishes this round either.
            await pipeline.diagnose(thorough=False)
        except Exception:
            return "analysis fails"
        return "the collector cannot store or analyse all its data" if pipeline.faults or pipeline.setbacks else None
