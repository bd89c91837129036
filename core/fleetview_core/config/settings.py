"""Settings: flags first, then `FLEETVIEW_*` variables, then one TOML file."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

from fleetview_core.catalog.causes import CAUSES, Owner, Remedy, Severity
from fleetview_core.catalog.xids import Override
from fleetview_core.config import alert_settings
from fleetview_core.config.alert_settings import AlertSettings, NotifySettings
from fleetview_core.model import sites
from fleetview_core.model.facts import MAX_NAME_LENGTH
from fleetview_core.parsers.files import read_toml
from fleetview_core.util import folders, pci
from fleetview_core.util.errors import FleetviewError, suggestion
from fleetview_core.util.times import SECOND, parse_duration

DEFAULT_PORT = 4318
DEFAULT_URL = f"http://127.0.0.1:{DEFAULT_PORT}"
MAX_FILE_BYTES = 2**20

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]
SiteName = Annotated[str, Meta(pattern=sites.NAME_PATTERN)]
Theme = Literal["dark", "light"]
ReportKind = Literal["drift", "availability", "xid", "all"]
ReportFormat = Literal["text", "markdown", "json", "csv", "html"]


class AgentSettings(Struct, forbid_unknown_fields=True):
    host: Name | None = None
    pool: Name | None = None
    interval: Annotated[float, Meta(ge=0.1, le=3600)] = 10.0
    driver_timeout: Annotated[float, Meta(ge=0.1, le=3600)] = 15.0
    start_timeout: Annotated[float, Meta(ge=0.1, le=3600)] = 60.0
    cuda_interval: Annotated[float, Meta(ge=0, le=86400)] = 60.0
    active_interval: Annotated[float, Meta(ge=0)] = 0.0
    environments: list[str] = []
    # PCI addresses of cards that the driver is not meant to list.
    ignore_gpus: list[str] = []
    state: str = field(default_factory=lambda: str(folders.agent_state()))
    spool_mib: Annotated[int, Meta(ge=1, le=16384)] = 256
    kernel_log: str = "/dev/kmsg"
    host_root: str = "/"


class CollectorSettings(Struct, forbid_unknown_fields=True):
    data: str = field(default_factory=lambda: str(folders.collector_data()))
    listen: str = f"127.0.0.1:{DEFAULT_PORT}"
    baseline: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    gpu_metrics: bool = False


class RetentionSettings(Struct, forbid_unknown_fields=True):
    samples: Annotated[float, Meta(ge=1)] = 30 * 86400.0
    rollups: Annotated[float, Meta(ge=1)] = 400 * 86400.0
    disk_gib: Annotated[float, Meta(gt=0)] = 100.0


class ScrapeSettings(Struct, forbid_unknown_fields=True):
    # dcgm-exporters, each `HOST`, `HOST:PORT` or a URL, in which the host may be a host list.
    targets: list[str] = []
    interval: Annotated[float, Meta(ge=0.1, le=3600)] = 30.0
    pool: Name | None = None


class ArchiveSettings(Struct, forbid_unknown_fields=True):
    url: str | None = None
    site: SiteName | None = None
    every: Annotated[float, Meta(ge=1, le=86400)] = 3600.0
    scheduler: str | None = None


class SiteSettings(Struct, forbid_unknown_fields=True):
    """One of the collectors that a client shows."""

    url: str = ""
    token: str | None = None
    token_file: str | None = None
    ca_file: str | None = None


class PoolSettings(Struct, forbid_unknown_fields=True):
    hosts: str = ""
    # On each host.
    gpus: Annotated[int, Meta(ge=0, le=1024)] = 0
    autoscaled: bool = False
    expire_after: Annotated[float, Meta(ge=1, le=30 * 86400)] = 600.0


class ReportSettings(Struct, forbid_unknown_fields=True):
    kind: ReportKind = "drift"
    # Empty switches it off.
    cron: str = "0 6 * * *"
    format: ReportFormat = "html"
    period: Annotated[float, Meta(ge=60, le=3660 * 86400)] = 7 * 86400.0
    keep: Annotated[int, Meta(ge=1, le=100_000)] = 90


class Settings(Struct, forbid_unknown_fields=True):
    url: str | None = None
    token: str | None = None
    token_file: str | None = None
    ca_file: str | None = None
    theme: Theme | None = None
    agent: AgentSettings = field(default_factory=AgentSettings)
    collector: CollectorSettings = field(default_factory=CollectorSettings)
    retention: RetentionSettings = field(default_factory=RetentionSettings)
    scrape: ScrapeSettings = field(default_factory=ScrapeSettings)
    alerts: AlertSettings = field(default_factory=AlertSettings)
    archive: ArchiveSettings = field(default_factory=ArchiveSettings)
    site: dict[SiteName, SiteSettings] = {}
    notify: dict[Name, NotifySettings] = {}
    xid: dict[int, Override] = {}
    sxid: dict[int, Override] = {}
    pool: dict[Name, PoolSettings] = {}
    report: dict[Annotated[str, Meta(pattern=r"^\w[\w-]{0,63}$")], ReportSettings] = {}


_SECTIONS: dict[str, type[Struct]] = {
    "agent": AgentSettings,
    "collector": CollectorSettings,
    "retention": RetentionSettings,
    "scrape": ScrapeSettings,
    "alerts": AlertSettings,
    "archive": ArchiveSettings,
}
_CODE_TABLES = ("xid", "sxid")
_NAMED_TABLES: dict[str, type[Struct]] = {
    "pool": PoolSettings,
    "report": ReportSettings,
    "notify": NotifySettings,
    "site": SiteSettings,
}
_TABLES = (*_SECTIONS, *_CODE_TABLES, *_NAMED_TABLES)
KEYS = [
    *(name for name in Settings.__struct_fields__ if name not in _TABLES),
    *(f"{section}.{name}" for section, struct in _SECTIONS.items() for name in struct.__struct_fields__),
]
VARIABLES = {"FLEETVIEW_" + key.replace(".", "_").upper(): key for key in KEYS}
_CHOICES: dict[str, list[str]] = {"cause": [*CAUSES], "severity": [*Severity], "owner": [*Owner], "action": [*Remedy]}
_WORDS = {
    "theme": Theme,
    "notify.kind": alert_settings.Kind,
    "report.kind": ReportKind,
    "report.format": ReportFormat,
}
_DURATIONS = (
    "agent.interval",
    "agent.driver_timeout",
    "agent.start_timeout",
    "agent.cuda_interval",
    "agent.active_interval",
    "pool.expire_after",
    "report.period",
    "scrape.interval",
    "retention.samples",
    "retention.rollups",
    "archive.every",
    *alert_settings.DURATIONS,
)
_PATHS = (
    "token_file",
    "agent.state",
    "agent.kernel_log",
    "agent.host_root",
    "collector.data",
    "collector.baseline",
    "collector.tls_cert",
    "collector.tls_key",
    "ca_file",
    "site.token_file",
    "site.ca_file",
    *alert_settings.PATHS,
)
# Kubernetes sets these in every pod for a service whose name starts with fleetview.
_NOT_SETTINGS = re.compile(r"FLEETVIEW_(CONFIG|CORPUS|(.*_)?(SERVICE_HOST|SERVICE_PORT.*|PORT|PORT_\d+_.*))")


def load(
    flags: Mapping[str, Any] | None = None, file: str | None = None, environment: Mapping[str, str] = os.environ
) -> Settings:
    """`flags` maps dotted keys to values; None stands for a flag that was not given."""
    path = _settings_file(file or environment.get("FLEETVIEW_CONFIG"))
    layers = [
        _from_file(path) if path else [],
        _from_environment(environment),
        [(key, value, "the command line") for key, value in (flags or {}).items() if value is not None],
    ]
    merged: dict[str, Any] = {}
    for layer in layers:
        # The two spell one setting, so either outranks both from a lower layer.
        if any(key in ("token", "token_file") for key, _, _ in layer):
            merged.pop("token", None)
            merged.pop("token_file", None)
        for key, value, origin in layer:
            merged[key] = _checked(key, value, origin)
    return msgspec.convert(_nested(merged), Settings, strict=False, str_keys=True)


def _settings_file(named: str | None) -> Path | None:
    if named:
        return Path(named).expanduser()
    return next((path for path in folders.settings_files() if os.path.isfile(path)), None)  # noqa: PTH113


def _from_file(path: Path) -> list[tuple[str, Any, str]]:
    try:
        flat = _flattened(tomllib.loads(read_toml(path, MAX_FILE_BYTES)))
    except RecursionError:
        raise FleetviewError(f"Settings file {path}: it is nested too deeply.") from None
    except ValueError as error:
        raise FleetviewError(f"{path} is not valid TOML: {error}") from None
    except FleetviewError as error:
        raise FleetviewError(f"Settings file {path}: {error}") from None
    return [(key, value, str(path)) for key, value in flat.items()]


def _from_environment(environment: Mapping[str, str]) -> list[tuple[str, Any, str]]:
    found = []
    for name, value in environment.items():
        if name in VARIABLES:
            if value:
                found.append((VARIABLES[name], value, name))
        elif name.startswith("FLEETVIEW_") and not _NOT_SETTINGS.fullmatch(name):
            # The environment is shared with other programs, so only what looks like a slip is an error.
            rest = name.removeprefix("FLEETVIEW_")
            known = {variable.removeprefix("FLEETVIEW_"): variable for variable in VARIABLES}
            unsectioned = any(short.endswith(f"_{rest}") for short in known)
            if unsectioned or rest.partition("_")[0].lower() in _SECTIONS or suggestion(rest, known, cutoff=0.65):
                raise FleetviewError(f"Unknown setting {name} in the environment.{suggestion(name, VARIABLES)}")
    return found


def _checked(key: str, value: Any, origin: str) -> Any:
    table, _, rest = key.partition(".")
    code, _, attribute = rest.partition(".")
    general = key
    if table in _CODE_TABLES:
        if not (code.isascii() and code.isdigit()) or attribute not in Override.__struct_fields__:
            known = ", ".join(Override.__struct_fields__)
            raise FleetviewError(f"Unknown setting {key} in {origin}. A table [{table}.CODE] takes: {known}.")
        if attribute in _CHOICES and (value := str(value).strip().lower()) not in _CHOICES[attribute]:
            raise FleetviewError(
                f"Bad value for {key} in {origin}: {value!r}. It takes: {', '.join(_CHOICES[attribute])}."
            )
    elif table in _NAMED_TABLES:
        name, _, attribute = rest.rpartition(".")
        fields, general = _NAMED_TABLES[table].__struct_fields__, f"{table}.{attribute}"
        if not name or attribute not in fields:
            raise FleetviewError(
                f"Unknown setting {key} in {origin}. A table [{table}.NAME] takes: {', '.join(fields)}."
            )
    elif key not in KEYS:
        misplaced = [known for known in KEYS if known.rpartition(".")[2] == key.rpartition(".")[2]]
        hint = suggestion(key, misplaced, cutoff=0) or suggestion(key, KEYS)
        raise FleetviewError(f"Unknown setting {key} in {origin}.{hint}")
    try:
        if general in _DURATIONS and isinstance(value, str):
            value = parse_duration(value) / SECOND
        if key == "agent.environments" and isinstance(value, str):
            value = value.split(os.pathsep)
        if key == "scrape.targets" and isinstance(value, str):
            value = value.split()
        if key == "agent.ignore_gpus":
            value = _pci_addresses(value)
        if general == "pool.hosts":
            value = ",".join(map(str, value)) if isinstance(value, list) else value
            _check_hostlist(value)
        if general in _PATHS and isinstance(value, str):
            value = os.path.expanduser(value)  # noqa: PTH111
        msgspec.convert(_nested({key: value}), Settings, strict=False, str_keys=True)
    except (msgspec.ValidationError, FleetviewError) as error:
        why = str(error).partition(" - at ")[0]
        why = "a site's name has up to 63 letters, digits, dots, dashes and underscores." if "{0,62}" in why else why
        why = f"{value!r}. It takes: {', '.join(get_args(_WORDS[general]))}." if general in _WORDS else why
        raise FleetviewError(f"Bad value for {key} in {origin}: {why}") from None
    return value


def _pci_addresses(value: object) -> list[str | None]:
    given = [str(one) for one in value] if isinstance(value, list) else str(value).replace(",", " ").split()
    if wrong := [one for one in given if not pci.normalise(one)]:
        raise FleetviewError(f"{wrong[0]!r} is not a PCI address. Write it like 0000:03:00.0.")
    return [pci.normalise(one) for one in given]


def _check_hostlist(value: object) -> None:
    # Imported here, so that an agent whose settings name no pool does not pay for it.
    from fleetview_core.util import hostlists

    hostlists.expand(value if isinstance(value, str) else "")


def _flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in table.items():
        key = prefix + name
        if isinstance(value, dict) and (value or key.partition(".")[0] in _TABLES):
            flat.update(_flattened(value, f"{key}."))
        else:
            flat[key] = value
    return flat


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in flat.items():
        *tables, name = key.split(".")
        # A pool's name may hold dots.
        tables[1:] = [".".join(tables[1:])] if tables[1:] else []
        table = document
        for step in tables:
            table = table.setdefault(step, {})
        table[name] = value
    return document
