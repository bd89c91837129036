"""Finding a collector and a token for it."""

import contextlib
import fcntl
import http.client
import ipaddress
import json
import ssl
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from fleetview_core.config.settings import DEFAULT_PORT, DEFAULT_URL, Settings
from fleetview_core.config.token_files import Role, checked_token, read_token
from fleetview_core.util import folders
from fleetview_core.util.errors import FleetviewError


class Trust(NamedTuple):
    """By default, the system's authorities."""

    ca_file: str | None = None
    # `ca_file` is the server's own certificate, so its names do not matter.
    pinned: bool = False
    client_cert: str | None = None
    client_key: str | None = None

    def context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
            if self.client_cert:
                context.load_cert_chain(self.client_cert, self.client_key, password="")
        except OSError as error:
            files = " or ".join(filter(None, (self.ca_file, self.client_cert)))
            raise FleetviewError(f"Cannot load a PEM certificate from {files}: {error.strerror}.") from None
        context.check_hostname = not self.pinned
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        return context


def why_unreachable(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        if "expired" in error.verify_message or "not yet valid" in error.verify_message:
            return f"its {error.verify_message.rstrip('.')}; renew it, or correct this host's clock"
        return f"its certificate is not trusted: {error.verify_message.rstrip('.')}; give its authority with --ca-file"
    if isinstance(error, ssl.SSLError) and "WRONG_VERSION_NUMBER" in str(error):
        return "it does not speak TLS; use http://"
    if isinstance(error, http.client.RemoteDisconnected | ConnectionResetError):
        return "it closed the connection; if it speaks TLS, use https://"
    return getattr(error, "strerror", None) or str(error).strip() or type(error).__name__


class Address(NamedTuple):
    url: str
    secure: bool
    host: str
    port: int
    prefix: str
    trust: Trust = Trust()

    @classmethod
    def parse(cls, url: str, trust: Trust | None = None) -> "Address":
        """A bare host name means plain HTTP on the OTLP port."""
        url, bare = url.strip().rstrip("/"), "://" not in url
        if "@" in url:
            raise FleetviewError("A collector's URL takes no user or password. Give the token with --token-file.")
        try:
            parts = urlsplit(f"http://{url}" if bare else url)
            secure = parts.scheme == "https"
            port = parts.port or (DEFAULT_PORT if bare else 443 if secure else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or not url.isascii() or " " in url:
                raise ValueError(url)
        except ValueError:
            raise FleetviewError(f"{url!r} is not a collector's URL. Write it like http://HOST:4318.") from None
        return cls(url, secure, parts.hostname, port, parts.path, trust or Trust())

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def connection(self, timeout: float) -> http.client.HTTPConnection:
        if self.secure:
            return http.client.HTTPSConnection(self.host, self.port, timeout=timeout, context=self.trust.context())
        return http.client.HTTPConnection(self.host, self.port, timeout=timeout)

    @property
    def exposure(self) -> str | None:
        """A warning, where tokens and data would cross a network unencrypted."""
        if self.secure or self.is_loopback:
            return None
        return f"{self.url} is PLAIN HTTP: anyone on the network can read the token and the data. Set up TLS."


class _Running(NamedTuple):
    started: float
    url: str
    data: str
    certificate: str = ""


@contextlib.contextmanager
def announced(url: str, data: Path, certificate: str | None = None) -> Iterator[None]:
    """While this is open, the same user's commands find the collector and its tokens without any setting."""
    note = folders.running_collectors() / f"{Address.parse(url).port}.json"
    with contextlib.ExitStack() as cleanup:
        # A collector with no home folder still serves; its clients then name a token.
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            own = str(Path(certificate).absolute()) if certificate else ""
            folders.write_atomically(
                note, json.dumps({"url": url, "data": str(data.resolve()), "certificate": own}).encode()
            )
            cleanup.callback(note.unlink, missing_ok=True)
            # The lock tells a live collector's note from one that a crash left.
            fcntl.flock(cleanup.enter_context(note.open()), fcntl.LOCK_EX)
        yield


def find_address(settings: Settings) -> Address:
    """The configured collector; else the local one on the default port; else the latest one started."""
    running = _running()
    usual = (one.url for one in running if Address.parse(one.url).port == DEFAULT_PORT)
    return address_of(settings.url or next(usual, running[0].url if running else DEFAULT_URL), settings)


def address_of(url: str, settings: Settings) -> Address:
    """A collector that the same user runs here is known by its certificate, whatever names that has."""
    own = next((one.certificate for one in _running() if one.url == url.strip().rstrip("/")), "")
    address = Address.parse(url, Trust(own, pinned=True) if own else Trust(settings.ca_file))
    if address.secure:
        address.trust.context()
    return address


def find_token(settings: Settings, address: Address, *roles: Role) -> str | None:
    """The configured token; else, for a collector on this machine only, the first readable one of `roles`."""
    if settings.token:
        return checked_token(settings.token, "The token")
    if settings.token_file:
        return read_token(Path(settings.token_file))
    running = [collector for collector in _running() if Address.parse(collector.url)[2:4] == address[2:4]]
    places = [collector.data for collector in running]
    if address.is_loopback:
        places += [collector.data for collector in _running() if Address.parse(collector.url).port == address.port]
        places.append(settings.collector.data)
    for place in places:
        for role in roles:
            with contextlib.suppress(FleetviewError):
                return read_token(Path(place, "tokens", role))
    return None


def _running() -> list[_Running]:
    found = []
    with contextlib.suppress(OSError):
        for note in folders.running_collectors().glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError), note.open() as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    found.append(_Running(note.stat().st_mtime, **json.load(file)))
    return sorted(found, reverse=True)
