"""Turns the settings into destinations, or says what is wrong with them. No error quotes a URL or a token."""

import importlib
import pkgutil
import re
from collections.abc import Collection
from dataclasses import dataclass

from fleetview_collector.alerting import senders
from fleetview_collector.alerting.endpoints import Endpoint, read_secret, web_url
from fleetview_collector.alerting.routing import Route
from fleetview_collector.model.messages import Sender
from fleetview_collector.reports.scheduler import DEFAULT_SCHEDULES
from fleetview_core.catalog.causes import CAUSES, Owner, Severity
from fleetview_core.config.alert_settings import AlertSettings, NotifySettings
from fleetview_core.config.settings import Settings
from fleetview_core.util.errors import FleetviewError, suggestion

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
        return Endpoint(web_url(_url("heartbeat_url", settings.heartbeat_url, settings.heartbeat_url_file)))
    except FleetviewError as error:
        raise FleetviewError(f"Bad heartbeat settings in [alerts]: {error}") from None


def _destination(name: str, own: NotifySettings, schedules: list[str]) -> Destination:
    url = _url("url", own.url, own.url_file)
    if not own.kind and "://" not in url:
        raise FleetviewError("the URL needs a scheme, such as https:// or slack://.")
    is_webhook = url.lower().startswith(("http://", "https://")) and not _TAKES_ITS_OWN_FORMAT.match(url)
    kind = own.kind or ("webhook" if is_webhook or (own.token_file and url.startswith("http")) else "apprise")
    _chosen("kind", kind, [module.name for module in pkgutil.iter_modules(senders.__path__)])
    sender: Sender = importlib.import_module(f"{senders.__name__}.{kind}").create(url, own)
    if own.reports and (sender.is_pager or sender.tracks_alerts):
        raise FleetviewError("Alertmanager and pagers take no reports. Send those by mail, chat or a webhook.")
    if not own.incidents and not own.reports:
        raise FleetviewError("with incidents = false and no reports, it would get nothing.")
    (severity,) = _chosen("severity", own.severity or ("critical" if sender.is_pager else "warning"), [*Severity])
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
    return read_secret(f"{key}_file", file) if file else (url or "").strip()
