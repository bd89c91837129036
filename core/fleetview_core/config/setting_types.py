"""The types of settings that are converted as they are read. Each names the function that converts it."""

import os
from typing import Annotated

from fleetview_core.util import pci
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import SECOND, parse_duration


def _seconds(value: object) -> object:
    return parse_duration(value) / SECOND if isinstance(value, str) else value


def _home_expanded(value: object) -> object:
    return os.path.expanduser(value) if isinstance(value, str) else value  # noqa: PTH111


def _pci_addresses(value: object) -> object:
    given = [str(one) for one in value] if isinstance(value, list) else str(value).replace(",", " ").split()
    if wrong := [one for one in given if not pci.normalise(one)]:
        raise FleetviewError(f"{wrong[0]!r} is not a PCI address. Write it like 0000:03:00.0.")
    return [pci.normalise(one) for one in given]


def _host_list(value: object) -> object:
    # Imported here, so that an agent whose settings name no pool does not pay for it.
    from fleetview_core.util import hostlists

    value = ",".join(map(str, value)) if isinstance(value, list) else value
    hostlists.expand(value if isinstance(value, str) else "")
    return value


# These are not msgspec's custom types, because those cannot have bounds.
Duration = Annotated[float, _seconds]
OptionalDuration = Annotated[float | None, _seconds]
FilePath = Annotated[str, _home_expanded]
OptionalPath = Annotated[str | None, _home_expanded]
PathList = Annotated[list[str], lambda value: value.split(os.pathsep) if isinstance(value, str) else value]
Words = Annotated[list[str], lambda value: value.split() if isinstance(value, str) else value]
PciAddresses = Annotated[list[str], _pci_addresses]
HostList = Annotated[str, _host_list]
