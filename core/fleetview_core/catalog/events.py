"""The kinds of event that a host's log can hold."""

from enum import StrEnum


class EventKind(StrEnum):
    XID = "xid"
    SXID = "sxid"
    FALLEN_OFF_BUS = "fallen-off-bus"
    INIT_FAILED = "init-failed"
    API_MISMATCH = "api-mismatch"
    BOOT = "boot"
    DRIVER_LOAD = "driver-load"
    SYSTEMD_RELOAD = "systemd-reload"


# The times at which every GPU started afresh.
RESTARTS = (EventKind.BOOT, EventKind.DRIVER_LOAD)

# These are not errors.
MILESTONES = (*RESTARTS, EventKind.SYSTEMD_RELOAD)
