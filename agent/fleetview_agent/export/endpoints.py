"""Where the agent sends: its collector, and any OTLP endpoint that the standard variables name."""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

from fleetview_agent.export.spool import Signal
from fleetview_core.client.discovery import Address, Trust
from fleetview_core.model import wire
from fleetview_core.util.errors import FleetviewError

_PATHS: dict[Signal, str] = {"logs": wire.LOGS_PATH, "metrics": wire.METRICS_PATH}
_PREFIX = "OTEL_EXPORTER_OTLP_"


class Endpoint(NamedTuple):
    address: Address
    path: str
    headers: tuple[tuple[str, str], ...] = ()
    compress: bool = True
    timeout: float = 20.0


# Events go first.
Endpoints = dict[Signal, Endpoint]


def of_collector(address: Address) -> Endpoints:
    return {signal: Endpoint(address, address.prefix + path) for signal, path in _PATHS.items()}


def of_environment(environment: Mapping[str, str]) -> Endpoints:
    """Empty where no variable names one."""
    found = {signal: _endpoint(signal, environment) for signal in _PATHS}
    return {signal: endpoint for signal, endpoint in found.items() if endpoint}


def _endpoint(signal: Signal, environment: Mapping[str, str]) -> Endpoint | None:
    def own(name: str) -> str:
        return environment.get(f"{_PREFIX}{signal.upper()}_{name}", "").strip()

    def value(name: str) -> str | None:
        return own(name) or environment.get(_PREFIX + name, "").strip() or None

    if not (url := value("ENDPOINT")):
        return None
    if value("PROTOCOL") not in (None, "http/protobuf"):
        raise FleetviewError(f"{_PREFIX}PROTOCOL is {value('PROTOCOL')}, and the agent supports only http/protobuf.")
    address = Address.parse(url, Trust(value("CERTIFICATE"), False, value("CLIENT_CERTIFICATE"), value("CLIENT_KEY")))
    if address.secure:
        address.trust.context()
    pairs = [entry.partition("=") for entry in (value("HEADERS") or "").split(",") if entry.strip()]
    headers = tuple((name.strip(), unquote(text.strip())) for name, _, text in pairs)
    if not all(name and text and (name + text).isascii() and (name + text).isprintable() for name, text in headers):
        # Its value holds a secret, so it is not quoted.
        raise FleetviewError(f"{_PREFIX}HEADERS must be written like name=value,name=value.")
    milliseconds = value("TIMEOUT") or "20000"
    if not (milliseconds.isascii() and milliseconds.isdigit() and int(milliseconds)):
        raise FleetviewError(f"{_PREFIX}TIMEOUT must be a number of milliseconds.")
    path = (address.prefix or "/") if own("ENDPOINT") else address.prefix + _PATHS[signal]
    return Endpoint(address, path, headers, value("COMPRESSION") != "none", int(milliseconds) / 1000)
