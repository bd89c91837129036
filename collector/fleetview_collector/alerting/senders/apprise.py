"""Sends to chat, pagers and mail. Imported only where a destination needs it, because apprise is slow to load."""

import asyncio
import logging
import re
import threading
from concurrent.futures import Future
from typing import Any
from urllib.parse import unquote

import apprise
from apprise import NotifyFormat, NotifyType
from apprise.attachment.memory import AttachMemory
from apprise.plugins import opsgenie, pagerduty
from apprise.plugins.email import NotifyEmail
from yarl import URL

from fleetview_collector.alerting import wording
from fleetview_collector.alerting.endpoints import Endpoint
from fleetview_collector.model.messages import Message, NotSent, Sender
from fleetview_core.config.alert_settings import NotifySettings
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import printable

SEND_SECONDS = 90

_TYPES = {"critical": NotifyType.FAILURE, "warning": NotifyType.WARNING, "info": NotifyType.INFO}
_ASSET = apprise.AppriseAsset(
    app_id="fleetview", app_desc="fleetview", app_url="", image_url_mask="", image_url_logo="", async_mode=False
)

# Their log lines can quote a URL.
for _library in ("apprise", "urllib3"):
    logging.getLogger(_library).propagate = False
    logging.getLogger(_library).addHandler(logging.NullHandler())


class AppriseSender(Sender):
    def __init__(self, url: str) -> None:
        self._url = url
        service = self._service()
        self.is_pager = isinstance(service, pagerduty.NotifyPagerDuty | opsgenie.NotifyOpsgenie)
        self._is_mail = isinstance(service, NotifyEmail)
        self._running: Future[None] | None = None

    async def send(self, message: Message, report: str | None) -> None:
        if not self.is_pager:
            await self._notify(self._service(), self._content(message, report))
            return
        if message.status not in ("resolved", "recovering"):
            await self._page(message)
        if message.status in ("resolved", "test"):
            for key in message.keys:
                await self._resolve(key, message)

    def _service(self) -> Any:
        """A new one for each message, so that no setting carries over."""
        service = apprise.Apprise.instantiate(self._url, asset=_ASSET)
        if service is None:
            raise FleetviewError(
                "apprise cannot use its URL. Check the scheme and the parts that this service needs against apprise's "
                'list of services. To post fleetview\'s own JSON to an https URL, set kind = "webhook".'
            )
        # Else a long message is refused whole.
        if service.overflow_mode == apprise.OverflowMode.UPSTREAM and not isinstance(service, NotifyEmail):
            service.overflow_mode = apprise.OverflowMode.TRUNCATE
        return service

    def _content(self, message: Message, report: str | None) -> dict[str, Any]:
        title, body, more = message.title, message.text, dict[str, Any]()
        if message.report and report:
            form = message.report["format"]
            if self._is_mail:
                name = message.report["id"].replace("/", "-")
                more["attach"] = AttachMemory(
                    content=report, name=name, mimetype="text/html" if form == "html" else "text/plain"
                )  # type: ignore[no-untyped-call]
            if self._is_mail and form == "html":
                body, more["body_format"] = report, NotifyFormat.HTML
            elif form in ("text", "markdown"):
                body = f"{body}\n\n{report}"
        if not self._is_mail:
            title, body = wording.inert(title), wording.inert(body)
        kind = NotifyType.SUCCESS if message.status == "resolved" else _TYPES[message.severity]
        return {"title": title, "body": body, "notify_type": kind, "body_format": NotifyFormat.TEXT, **more}

    async def _page(self, message: Message) -> None:
        service = self._service()
        if isinstance(service, pagerduty.NotifyPagerDuty):
            service.action, service.dedup = pagerduty.PagerDutyAction.TRIGGER, message.keys[-1]
            # The summary is cut at 1,024 characters.
            service.details = {**service.details, "message": wording.inert(message.text)}
        else:
            service.action, service.alias = opsgenie.OpsgenieAlertAction.NEW, message.keys[-1]
        await self._notify(service, self._content(message, None))

    async def _resolve(self, key: str, message: Message) -> None:
        service = self._service()
        if isinstance(service, pagerduty.NotifyPagerDuty):
            service.action, service.dedup = pagerduty.PagerDutyAction.RESOLVE, key
            await self._notify(service, self._content(message, None))
            return
        # apprise closes only what the same object opened, which no restart survives.
        url = URL(opsgenie.OPSGENIE_API_LOOKUP[service.region_name]) / key / "close" % {"identifierType": "alias"}
        endpoint = Endpoint(url, {"Authorization": f"GenieKey {service.apikey}"})
        await endpoint.call({"source": "fleetview", "note": wording.inert(message.text)})

    async def _notify(self, service: Any, content: dict[str, Any]) -> None:
        """In a daemon thread, so that a hung server holds up neither the loop nor the collector's exit."""
        if self._running and not self._running.done():
            raise NotSent("it has still not answered the last attempt")
        done = self._running = Future()
        done.set_running_or_notify_cancel()

        def attempt() -> None:
            said: list[str] = []
            try:
                sent = apprise.Apprise(service, asset=_ASSET).notify(
                    **content, log_level=logging.WARNING, log_callback=lambda entry, _: said.append(entry.message)
                )
            except Exception as error:
                sent, said = None, [f"apprise failed ({type(error).__name__})"]
            if sent:
                done.set_result(None)
            else:
                done.set_exception(NotSent(self._without_secrets(said[0]) if said else "the service refused it"))

        threading.Thread(target=attempt, name="apprise", daemon=True).start()
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await asyncio.wrap_future(done)
        except TimeoutError:
            raise NotSent(f"no answer in {SEND_SECONDS} s") from None

    def _without_secrets(self, text: str) -> str:
        """Any part of the URL may be the secret."""
        parts = {form for part in re.split(r"[/:@?&=#,]", self._url)[1:] for form in (part, unquote(part))}
        for part in sorted((part for part in parts if len(part) > 3), key=len, reverse=True):
            text = re.sub(re.escape(part), "...", text, flags=re.IGNORECASE)
        return printable(text)[:200].rstrip(".")


def create(url: str, settings: NotifySettings) -> Sender:
    if settings.token_file or settings.ca_file:
        raise FleetviewError("token_file and ca_file are for Alertmanager and webhooks. apprise reads its URL alone.")
    return AppriseSender(url)
