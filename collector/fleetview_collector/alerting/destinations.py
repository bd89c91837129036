"""Turns the settings into destinations, or says what is wrong with them. No error quotes a URL or a token."""

import re
import ssl
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from yarl import URL

from fleetview_collector.alerting.routing import Route
from fleetview_collector.alerting.web_senders import AlertmanagerSender, Endpoint, WebhookSender
from fleetview_collector.model.messages import Sender
from fleetview_collector.reports.scheduler import DEFAULT_SCHEDULES
from fleetview_core.catalog.causes import CAUSES, Owner, Severity
from fleetview_core.config.alert_settings import AlertSettings, NotifySettings
from fleetview_core.config.settings import Settings
from fleetview_core.parsers.files import read_exactly
from fleetview_core.util.errors import FleetviewError, suggestion

MAX_SECRET_BYTES = 2**16
# Discord and Google Chat refuse fleetview's JSON. apprise knows their URLs.
_TAKES_ITS_OWN_FORMAT = re.compile(r"https://(discord(app)?\.com(?!/\S*/slack)|chat\.googleapis\.com)[:/]", re.I)


@dataclass(frozen=True)
class Destination:
    name: str
    kind: str
    sender: Sender
    # None where it takes no incidents.
    route: Route | None
    reports: frozenset[str]


def from_settings(settings: Settings) -> list[Destination]:
    schedules = [name for name, one in (DEFAULT_SCHEDULES | settings.report).items() if one.cron]
    found = []
    for name, own in settings.notify.items():
        try:
            found.append(_destination(name, own, schedules))
        except FleetviewError as error:
            raise FleetviewError(f"Bad settings in [notify.{name}]: {error}") from None
    return found


def heartbeat(settings: AlertSettings) -> Endpoint | None:
    if settings.heartbeat_url is None and settings.heartbeat_url_file is None:
        return None
    try:
        return Endpoint(_web_url(_url("heartbeat_url", settings.heartbeat_url, settings.heartbeat_url_file)))
    except FleetviewError as error:
        raise FleetviewError(f"Bad heartbeat settings in [alerts]: {error}") from None


def _destination(name: str, own: NotifySettings, schedules: list[str]) -> Destination:
    url, is_pager = _url("url", own.url, own.url_file), False
    if not own.kind and "://" not in url:
        raise FleetviewError("the URL needs a scheme, such as https:// or slack://.")
    is_webhook = url.lower().startswith(("http://", "https://")) and not _TAKES_ITS_OWN_FORMAT.match(url)
    kind = own.kind or ("webhook" if is_webhook or (own.token_file and url.startswith("http")) else "apprise")
    sender: Sender
    if kind == "apprise":
        if own.token_file or own.ca_file:
            raise FleetviewError(
                "token_file and ca_file are for Alertmanager and webhooks. apprise reads its URL alone."
            )
        from fleetview_collector.alerting.apprise_sender import AppriseSender

        sender = service = AppriseSender(url)
        is_pager = service.is_pager
    else:
        sender = (WebhookSender if kind == "webhook" else AlertmanagerSender)(_endpoint(url, own))
    if own.reports and (is_pager or kind == "alertmanager"):
        raise FleetviewError("Alertmanager and pagers take no reports. Send those by mail, chat or a webhook.")
    if not own.incidents and not own.reports:
        raise FleetviewError("with incidents = false and no reports, it would get nothing.")
    (severity,) = _chosen("severity", own.severity or ("critical" if is_pager else "warning"), [*Severity])
    owners, causes = _chosen("owners", own.owners, [*Owner]), _chosen("causes", own.causes, CAUSES)
    route = Route(Severity(severity), owners, _chosen("pools", own.pools, None), causes)
    return Destination(name, kind, sender, route if own.incidents else None, _chosen("reports", own.reports, schedules))


def _chosen(key: str, given: list[str] | str, known: Collection[str] | None) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given
    for name in names:
        if known is not None and name not in known:
            hint = suggestion(name, known) or f" It takes: {', '.join(known) or 'nothing yet'}."
            raise FleetviewError(f"{name!r} is not known in {key}.{hint}")
    return frozenset(names)


def _url(key: str, url: str | None, file: str | None) -> str:
    if bool(url) == bool(file):
        raise FleetviewError(f"give one of {key} and {key}_file.")
    return _secret(f"{key}_file", file) if file else (url or "").strip()


def _secret(key: str, file: str) -> str:
    if "://" in file:
        raise FleetviewError(f"{key} takes a file's path, not a URL.")
    try:
        secret = read_exactly(Path(file), MAX_SECRET_BYTES).strip()
    except FleetviewError as error:
        raise FleetviewError(f"{key} {file}: {error}") from None
    if not secret or not secret.isprintable():
        raise FleetviewError(f"{key} {file} must hold one line.")
    return secret


def _web_url(text: str) -> URL:
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    except ValueError:
        pass
    raise FleetviewError("the URL must look like http://HOST:PORT/PATH or https://HOST/PATH.")


def _endpoint(text: str, own: NotifySettings) -> Endpoint:
    url = _web_url(text)
    if own.token_file and (url.user or url.password):
        raise FleetviewError("give token_file or a password in the URL, not both.")
    headers = {"Authorization": f"Bearer {_secret('token_file', own.token_file)}"} if own.token_file else {}
    try:
        return Endpoint(url, headers, ssl.create_default_context(cafile=own.ca_file) if own.ca_file else True)
    except ssl.SSLError:
        raise FleetviewError(f"ca_file {own.ca_file} holds no PEM certificate.") from None
    except OSError as error:
        raise FleetviewError(f"ca_file {own.ca_file} cannot be used: {error.strerror}") from None
