"""Keeps what is posted to a receiver within a size that receivers take."""

from collections.abc import Iterator
from typing import Any

import msgspec

# Common web frameworks refuse more than 100 KB unless told otherwise, and nginx more than 1 MiB.
MAX_BYTES, MAX_REPORT_BYTES = 64 * 1024, 900 * 1024
# The longest that any list may be, and the number of incidents, at each try.
_TRIES = ((1000, 50), (100, 50), (20, 20), (5, 5))


def size_of(document: object) -> int:
    return len(msgspec.json.encode(document))


def fitted(document: dict[str, Any]) -> dict[str, Any]:
    """A webhook's body, as whole as it can be."""
    limit = MAX_REPORT_BYTES if "report" in document else MAX_BYTES
    tries = (_cut(document, *most) for most in _TRIES)
    return (
        document
        if size_of(document) <= limit
        else next((one for one in tries if size_of(one) <= limit), smallest(document))
    )


def smallest(document: dict[str, Any]) -> dict[str, Any]:
    """Its words alone."""
    report = {"report": document["report"] | {"content": None}} if "report" in document else {}
    return _cut(document, 0, 0) | report | {"keys": document["keys"][-20:]}


def batches(alerts: list[dict[str, object]]) -> Iterator[list[dict[str, object]]]:
    """At least one, even if it is empty."""
    batch, size = list[dict[str, object]](), 2
    for alert in alerts:
        own = size_of(alert) + 1
        if batch and size + own > MAX_BYTES:
            yield batch
            batch, size = [], 2
        batch.append(alert)
        size += own
    yield batch


def _cut(document: dict[str, Any], longest: int, incidents: int) -> dict[str, Any]:
    return document | {
        "hosts": document["hosts"][:longest],
        "hosts_left_out": max(0, len(document["hosts"]) - longest) + document["hosts_left_out"],
        "incidents": [_shortened(one, longest) for one in document["incidents"][:incidents]],
        "incidents_left_out": max(0, len(document["incidents"]) - incidents) + document["incidents_left_out"],
        "shortened": True,
    }


def _shortened(value: Any, longest: int) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(inner, longest) for key, inner in value.items()}
    if isinstance(value, list):
        return [_shortened(inner, longest) for inner in value[:longest]]
    return value[:2000] if isinstance(value, str) else value
