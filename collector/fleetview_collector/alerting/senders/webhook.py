"""Posts each message as JSON."""

from typing import Any

from fleetview_collector.alerting import sizes, wording
from fleetview_collector.alerting.endpoints import Endpoint, TooLarge, endpoint_of
from fleetview_collector.model.messages import Message, Sender
from fleetview_core.config.alert_settings import NotifySettings
from fleetview_core.util.times import to_iso

_WORKFLOW_HOSTS, _CARD_LENGTH = (".logic.azure.com", ".api.powerplatform.com"), 4000


def _card(text: str) -> dict[str, Any]:
    """What a Teams workflow posts. It goes beside the usual fields, which other flows on the same hosts read."""
    blocks = [{"type": "TextBlock", "text": line, "wrap": True} for line in text[:_CARD_LENGTH].splitlines() if line]
    content = {"type": "AdaptiveCard", "version": "1.4", "body": blocks}
    card = {"contentType": "application/vnd.microsoft.card.adaptive", "content": content}
    return {"type": "message", "attachments": [card]}


class WebhookSender(Sender):
    wants_details = True

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def send(self, message: Message, report: str | None) -> None:
        document: dict[str, Any] = {
            "version": 1,
            "id": message.id,
            "time": to_iso(message.created),
            "status": message.status,
            "thread": message.group,
            "severity": message.severity,
            # Chat services' own webhooks show these two.
            "title": wording.inert(message.title),
            "text": wording.inert(f"{message.title}\n{message.text}"),
            # A test or a report has the same fields as an alert.
            **{"keys": message.keys, "hosts": [], "incidents": [], "incidents_left_out": 0} | message.details,
            "hosts_left_out": 0,
            "shortened": False,
            **({"report": {**message.report, "content": report}} if message.report else {}),
        }
        if (self._endpoint.url.host or "").endswith(_WORKFLOW_HOSTS):
            document |= _card(document["text"])
        try:
            await self._endpoint.call(sizes.fitted(document))
        except TooLarge:
            await self._endpoint.call(sizes.smallest(document))


def create(url: str, settings: NotifySettings) -> Sender:
    return WebhookSender(endpoint_of(url, settings))
