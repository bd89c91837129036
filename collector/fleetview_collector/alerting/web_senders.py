"""Sends to Alertmanager and to webhooks."""

import os
import ssl
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from fleetview_collector.alerting import sizes, wording
from fleetview_collector.alerting.sent_alerts import SentAlert
from fleetview_collector.model.messages import Message, NotSent
from fleetview_core.util import times
from fleetview_core.util.retry_after import seconds_to_wait
from fleetview_core.util.times import HOUR, Micros, to_iso

REQUEST_SECONDS = 15
LONGEST_RETRY_AFTER = 900
_WORKFLOW_HOSTS, _CARD_LENGTH = (".logic.azure.com", ".api.powerplatform.com"), 4000
ALERTS_PATH = "/api/v2/alerts"
# Long, so that a collector's restart does not look like a recovery.
ALERT_LIFETIME = 6 * HOUR

_ABOUT_THE_MESSAGE = (400, 413, 422)
# By OpenSSL's code, because its own words name the host.
_CERTIFICATE_FAULTS = {
    9: "is not valid yet",
    10: "has expired",
    62: "is for another name",
    64: "is for another address",
}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class TooLarge(NotSent):
    """A smaller message may get through."""


@dataclass(frozen=True, repr=False)
class Endpoint:
    url: URL
    headers: dict[str, str] = field(default_factory=dict)
    tls: ssl.SSLContext | bool = True

    async def call(self, document: object = None) -> None:
        """A POST of the document, or a GET without one. aiohttp's errors quote the URL, so none is passed on."""
        body = None if document is None else msgspec.json.encode(document)
        headers = self.headers | ({"Content-Type": "application/json"} if body else {})
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(REQUEST_SECONDS), trust_env=True) as session,
                session.request(
                    "POST" if body else "GET", self.url, data=body, headers=headers, ssl=self.tls, allow_redirects=False
                ) as response,
            ):
                status, wait = response.status, response.headers.get("Retry-After", "")
        except TimeoutError:
            raise NotSent(f"no answer in {REQUEST_SECONDS} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NotSent(_reason(error)) from None
        if not 200 <= status < 300:
            raise (TooLarge if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE else NotSent)(
                f"it answered {status} {_PHRASES.get(status, '')}".strip(),
                final=status in _ABOUT_THE_MESSAGE,
                retry_after=seconds_to_wait(wait, LONGEST_RETRY_AFTER),
            )


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        code = getattr(error.certificate_error, "verify_code", 0)
        return f"its TLS certificate {_CERTIFICATE_FAULTS.get(code, 'is not trusted; set ca_file if it is your own')}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "it does not speak TLS" if "WRONG_VERSION_NUMBER" in str(error) else "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name does not resolve"
    if isinstance(error, OSError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0).lower()
    return f"the request failed ({type(error).__name__})"


def _card(text: str) -> dict[str, Any]:
    """What a Teams workflow posts. It goes beside the usual fields, which other flows on the same hosts read."""
    blocks = [{"type": "TextBlock", "text": line, "wrap": True} for line in text[:_CARD_LENGTH].splitlines() if line]
    content = {"type": "AdaptiveCard", "version": "1.4", "body": blocks}
    card = {"contentType": "application/vnd.microsoft.card.adaptive", "content": content}
    return {"type": "message", "attachments": [card]}


class WebhookSender:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def send(self, message: Message, report: str | None) -> None:
        document: dict[str, Any] = {
            "version": 1,
            "id": message.id,
            "time": to_iso(message.created),
            "status": message.status,
            "thread": message.thread,
            "severity": message.severity,
            # Chat services' own webhooks show these two.
            "title": wording.inert(message.title),
            "text": wording.inert(f"{message.title}\n{message.text}"),
            # A test or a report has the same fields as news.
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


class AlertmanagerSender:
    def __init__(self, endpoint: Endpoint) -> None:
        base = endpoint.url.path.rstrip("/").removesuffix(ALERTS_PATH)
        self._endpoint = Endpoint(
            endpoint.url.with_path(base + ALERTS_PATH, keep_query=True), endpoint.headers, endpoint.tls
        )

    async def send(self, message: Message, report: str | None) -> None:
        now, alerts = times.now(), message.alerts
        if message.status == "test":
            labels = {"alertname": "fleetview-test", "severity": message.severity, "source": "fleetview"}
            alerts = [SentAlert(labels, {"summary": message.title, "description": message.text}, now, now + HOUR // 12)]
        # With no alerts, the request still shows whether Alertmanager is there.
        for batch in sizes.batches([_postable(alert, now) for alert in alerts]):
            await self._post(batch)

    async def _post(self, alerts: list[dict[str, object]]) -> None:
        try:
            await self._endpoint.call(alerts)
        except TooLarge:
            if len(alerts) < 2:
                raise
            await self._post(alerts[: len(alerts) // 2])
            await self._post(alerts[len(alerts) // 2 :])


def _postable(alert: SentAlert, now: Micros) -> dict[str, object]:
    times_of = {"startsAt": to_iso(alert.starts), "endsAt": to_iso(alert.ends or now + ALERT_LIFETIME)}
    return {"labels": alert.labels, "annotations": alert.annotations, **times_of}
