"""The settings `[alerts]` and `[notify.NAME]`."""

from typing import Annotated

from msgspec import Meta, Struct

from fleetview_core.config.setting_types import Duration, OptionalPath

_Wait = Annotated[Duration, Meta(ge=0, le=3600)]


class AlertSettings(Struct, forbid_unknown_fields=True):
    group_wait: _Wait = 30.0
    group_interval: _Wait = 120.0
    # A state that is back within ten minutes is the same incident, and should not be a second page.
    resolve_wait: _Wait = 600.0
    # Zero sends no reminders.
    repeat: Annotated[Duration, Meta(ge=0, le=30 * 86400)] = 0.0
    heartbeat_url: str | None = None
    heartbeat_url_file: OptionalPath = None
    heartbeat_interval: Annotated[Duration, Meta(ge=0.1, le=86400)] = 60.0


class NotifySettings(Struct, forbid_unknown_fields=True):
    # Left out, it is a webhook for an http(s) URL and apprise for any other. The collector checks it.
    kind: str | None = None
    url: str | None = None
    url_file: OptionalPath = None
    token_file: OptionalPath = None
    ca_file: OptionalPath = None
    incidents: bool = True
    # The mildest that it gets. Left out, it is critical for a pager and warning for any other.
    severity: str | None = None
    # An empty list takes all.
    owners: list[str] | str = []
    pools: list[str] | str = []
    causes: list[str] | str = []
    # The schedules whose reports it gets.
    reports: list[str] | str = []
