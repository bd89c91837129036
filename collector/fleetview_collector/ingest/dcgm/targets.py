"""The exporters that the settings list."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from yarl import URL

from fleetview_core.util import hostlists
from fleetview_core.util.errors import FleetviewError

DEFAULT_PORT = 9400

_TARGET = re.compile(
    r"(?:(?P<scheme>https?)://)?(?P<login>[^/@]*@)?(?:(?P<ipv6>\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\])|(?P<hosts>[\w.,\[\]-]+))"
    r"(?::(?P<port>[0-9]{1,5}))?(?P<path>/\S*)?"
)


class Target(NamedTuple):
    host: str
    url: str


def expand(listed: Iterable[str]) -> list[Target]:
    targets = []
    for text in listed:
        found = _TARGET.fullmatch(text.strip())
        try:
            if not found:
                raise ValueError
            # A URL with a path means what it says, as it would to curl.
            whole = found["scheme"] and found["path"] not in (None, "/")
            port = f":{found['port'] or DEFAULT_PORT}" if found["port"] or not whole else ""
            path = "/metrics" if found["path"] in (None, "/") else found["path"]
            for host in [found["ipv6"]] if found["ipv6"] else hostlists.expand(found["hosts"]):
                url = URL(f"{found['scheme'] or 'http'}://{found['login'] or ''}{host}{port}{path}")
                targets.append(Target(host.strip("[]"), str(url)))
        except (ValueError, FleetviewError):
            shown = re.sub(r"(?s)^(\s*\w+://)?.*@", r"\1", text)
            raise FleetviewError(
                f"Bad value for scrape.targets: {shown!r}. Write HOST, HOST:PORT or a URL, such as gpu[001-064]:9400."
            ) from None
    return list(dict.fromkeys(targets))
