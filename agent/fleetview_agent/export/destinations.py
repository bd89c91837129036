"""The agent's senders, each with a spool of its own."""

import logging
import os
from pathlib import Path

from fleetview_agent.export import endpoints
from fleetview_agent.export.sender import Sender
from fleetview_agent.export.spool import Spool
from fleetview_core.client import discovery
from fleetview_core.config.settings import DEFAULT_URL, Settings
from fleetview_core.config.token_files import Role
from fleetview_core.util.errors import FleetviewError

log = logging.getLogger(__name__)


def senders(settings: Settings, state: Path) -> list[Sender]:
    """The collector's comes first. With no collector named, the OpenTelemetry variables take its place."""
    try:
        others = endpoints.of_environment(os.environ)
    except FleetviewError as error:
        if not settings.url:
            raise
        # The variables may be meant for the host's applications.
        log.warning("%s They are ignored.", error)
        others = {}
    found, size, addresses = [], settings.agent.spool_mib * 2**20, {one.address for one in others.values()}
    if settings.url or not others:
        # Never a collector that merely happens to be running here, such as a demo's.
        address = discovery.address_of(settings.url or DEFAULT_URL, settings)
        addresses.add(address)
        found.append(
            Sender(
                Spool(state / "spool", size),
                endpoints.of_collector(address),
                lambda: discovery.find_token(settings, address, Role.AGENT),
                state / "collector.id",
            )
        )
    if others:
        found.append(
            Sender(Spool(state / "spool-otlp", size), others, lambda: None, state / "otlp.id", is_collector=False)
        )
    for exposure in filter(None, (address.exposure for address in addresses)):
        log.warning("%s", exposure)
    return found
