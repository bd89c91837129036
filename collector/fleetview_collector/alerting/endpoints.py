"""An HTTP endpoint that takes messages, and the ways in which calling it fails."""

import os
import ssl
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import aiohttp
import msgspec
from yarl import URL

from fleetview_collector.model.messages import NotSent
from fleetview_core.config.alert_settings import NotifySettings
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.retry_after import seconds_to_wait
from fleetview_core.util.text_files import read_text

REQUEST_SECONDS = 15
LONGEST_RETRY_AFTER = 900

_ABOUT_THE_MESSAGE = (400, 413, 422)
# By OpenSSL's code, because its own words name the host.
_CERTIFICATE_FAULTS = {
    9: "is not valid yet",
    10: "has expired",
    62: "is for another name",
    64: "is for another address",
}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class TooLarge(NotSent):
    """A smaller message may get through."""


@dataclass(frozen=True, repr=False)
class Endpoint:
    url: URL
    headers: dict[str, str] = field(default_factory=dict)
    tls: ssl.SSLContext | bool = True

    async def call(self, document: object = None) -> None:
        """A POST of the document, or a GET without one. aiohttp's errors quote the URL, so none is passed on."""
        body = None if document is None else msgspec.json.encode(document)
        headers = self.headers | ({"Content-Type": "application/json"} if body else {})
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(REQUEST_SECONDS), trust_env=True) as session,
                session.request(
                    "POST" if body else "GET", self.url, data=body, headers=headers, ssl=self.tls, allow_redirects=False
                ) as response,
            ):
                status, wait = response.status, response.headers.get("Retry-After", "")
        except TimeoutError:
            raise NotSent(f"no answer in {REQUEST_SECONDS} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise NotSent(_reason(error)) from None
        if not 200 <= status < 300:
            raise (TooLarge if status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE else NotSent)(
                f"it answered {status} {_PHRASES.get(status, '')}".strip(),
                final=status in _ABOUT_THE_MESSAGE,
                retry_after=seconds_to_wait(wait, LONGEST_RETRY_AFTER),
            )


def _reason(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        code = getattr(error.certificate_error, "verify_code", 0)
        return f"its TLS certificate {_CERTIFICATE_FAULTS.get(code, 'is not trusted; set ca_file if it is your own')}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "it does not speak TLS" if "WRONG_VERSION_NUMBER" in str(error) else "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "its host name does not resolve"
    if isinstance(error, OSError) and (error.errno or 0) > 0:
        return os.strerror(error.errno or 0).lower()
    return f"the request failed ({type(error).__name__})"


MAX_SECRET_BYTES = 2**16


def read_secret(key: str, file: str) -> str:
    if "://" in file:
        raise FleetviewError(f"{key} takes a file's path, not a URL.")
    try:
        secret = read_text(Path(file), MAX_SECRET_BYTES).strip()
    except FleetviewError as error:
        raise FleetviewError(f"{key} {file}: {error}") from None
    if not secret or not secret.isprintable():
        raise FleetviewError(f"{key} {file} must hold one line.")
    return secret


def web_url(text: str) -> URL:
    try:
        url = URL(text)
        if url.scheme in ("http", "https") and url.host:
            return url
    except ValueError:
        pass
    raise FleetviewError("the URL must look like http://HOST:PORT/PATH or https://HOST/PATH.")


def endpoint_of(text: str, own: NotifySettings) -> Endpoint:
    url = web_url(text)
    if own.token_file and (url.user or url.password):
        raise FleetviewError("give token_file or a password in the URL, not both.")
    headers = {"Authorization": f"Bearer {read_secret('token_file', own.token_file)}"} if own.token_file else {}
    try:
        return Endpoint(url, headers, ssl.create_default_context(cafile=own.ca_file) if own.ca_file else True)
    except ssl.SSLError:
        raise FleetviewError(f"ca_file {own.ca_file} holds no PEM certificate.") from None
    except OSError as error:
        raise FleetviewError(f"ca_file {own.ca_file} cannot be used: {error.strerror}") from None
