"""Finds the collectors in an archive."""

import io
import itertools

import polars as pl

from fleetview_collector.archive import layout, overlaps
from fleetview_collector.archive.bucket import Bucket
from fleetview_collector.archive.layout import Manifest
from fleetview_collector.archive.overlaps import Coverage
from fleetview_collector.archive.replica import Source
from fleetview_core.util.errors import FleetviewError, first_line, suggestion


async def sources(url: str, site: str | None) -> list[Source]:
    """By site, and within one the collector that was heard from last comes last. `site` may be a comma list."""
    bucket = Bucket(url)
    layout.refuse_newer(await bucket.top_folders())
    paths = [path for path in await bucket.paths(layout.MANIFESTS) if path.endswith(".json")]
    if not paths:
        raise FleetviewError(
            f"Nothing is archived in {bucket.url}. Give the URL that the collectors have as --archive, "
            "and see `fleetview archive status` there."
        )
    known = sorted({path.split("/")[-2] for path in paths})
    wanted = known if site is None else [name.strip() for name in site.split(",")]
    for name in (name for name in wanted if name not in known):
        raise FleetviewError(f"The archive has no site {name!r}.{suggestion(name, known)} It has: {', '.join(known)}.")
    manifests = [layout.manifest_from(path, await bucket.get(path)) for path in paths if path.split("/")[-2] in wanted]
    manifests.sort(key=lambda one: (one.site, one.as_of, one.collector))
    by_site = [list(own) for _, own in itertools.groupby(manifests, lambda one: one.site)]
    return [source for own in by_site for source in await _of_site(bucket, own)]


async def _of_site(bucket: Bucket, manifests: list[Manifest]) -> list[Source]:
    if len(manifests) == 1:
        return [Source(bucket.url, manifests[0])]
    known = {one.collector: await _witnessed(bucket, one) for one in manifests}
    by_host: dict[str, dict[str, Coverage]] = {}
    for collector, hosts in known.items():
        for host, coverage in hosts.items():
            by_host.setdefault(host, {})[collector] = coverage
    shared = {host: overlaps.owned_periods(coverages) for host, coverages in by_host.items() if len(coverages) > 1}
    found = []
    for place, manifest in enumerate(manifests, 1):
        hosts = known[manifest.collector]
        later = [one for one in manifests[place:] if not known[one.collector].keys().isdisjoint(hosts)]
        taken_over = hosts.keys() & {host for one in later for host in known[one.collector]}
        owned_periods = {host: shared[host][manifest.collector] for host in hosts.keys() & shared.keys()}
        is_replaced = place < len(manifests) and 2 * len(taken_over) >= len(hosts)
        found.append(Source(bucket.url, manifest, owned_periods, later, is_replaced))
    return found


async def _witnessed(bucket: Bucket, manifest: Manifest) -> dict[str, Coverage]:
    found = {}
    for part in manifest.parts("hosts").values():
        try:
            frame = pl.read_parquet(io.BytesIO(await bucket.get_listed(part.path)))
        except pl.exceptions.PolarsError as error:
            raise layout.Damaged(part.path, first_line(error)) from None
        for host, first, last in frame.select("host", pl.col("first_seen", "last_seen").dt.epoch("us")).rows():
            found[host] = Coverage(manifest.begins, manifest.as_of, first, last)
    return found
