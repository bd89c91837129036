"""What waits in an outbox, and how sending it can fail."""

import secrets
from typing import Any

from msgspec import Struct, field

from fleetview_core import schemas
from fleetview_core.util.times import Micros


class SentAlert(Struct):
    # Its identity, so they are kept as first sent until the severity changes.
    labels: dict[str, str]
    annotations: dict[str, str]
    starts: Micros
    ends: Micros | None = None


class Message(Struct):
    # An alert group's status, or `report`, `test` or `alerts`.
    status: str
    created: Micros
    title: str = ""
    text: str = ""
    severity: str = "info"
    group: str | None = field(default=None, name="thread")
    # A pager's dedup keys; the last is the current one.
    keys: list[str] = []
    # The rest of a webhook's body.
    details: dict[str, Any] = {}
    alerts: list[SentAlert] = []
    report: schemas.KeptReport | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))


class NotSent(Exception):
    """Its text never holds the destination's URL."""

    def __init__(self, reason: str, *, final: bool = False, retry_after: float = 0) -> None:
        super().__init__(reason)
        # Whether the same message would only be refused again.
        self.final, self.retry_after = final, retry_after


class Sender:
    """The base of the channels in `alerting/senders/`."""

    # It keeps its own list of firing alerts, so it gets `Message.alerts`, and is reminded of them.
    tracks_alerts = False
    # It gets the incidents in full, in `Message.details`.
    wants_details = False
    # It wakes people, so by default it gets only critical incidents.
    is_pager = False

    async def send(self, message: Message, report: str | None) -> None:
        """`report` is the content of the message's report. Raises NotSent."""
        raise NotImplementedError
