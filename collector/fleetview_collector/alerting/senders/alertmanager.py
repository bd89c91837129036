"""Sends alerts to Prometheus Alertmanager."""

from fleetview_collector.alerting import sizes
from fleetview_collector.alerting.endpoints import Endpoint, TooLarge, endpoint_of
from fleetview_collector.model.messages import Message, Sender, SentAlert
from fleetview_core.config.alert_settings import NotifySettings
from fleetview_core.util import times
from fleetview_core.util.times import HOUR, Micros, to_iso

ALERTS_PATH = "/api/v2/alerts"

# Long, so that a collector's restart does not look like a recovery.
ALERT_LIFETIME = 6 * HOUR


class AlertmanagerSender(Sender):
    tracks_alerts = True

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


def create(url: str, settings: NotifySettings) -> Sender:
    return AlertmanagerSender(endpoint_of(url, settings))
