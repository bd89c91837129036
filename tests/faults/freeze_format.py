"""Writes a sample of each new format to `formats/`: `python -m tests.faults.freeze_format`. Old ones stay."""

import tarfile
import tempfile
from pathlib import Path

from fleetview_collector.archive import layout
from fleetview_collector.store.db import migrations
from tests.faults.sites import FaultSite
from tests.rig import multi_site
from tests.rig.facts import gpus, readings, xid

FORMATS = Path(__file__).with_name("formats")


def data_folder(site):
    site.start_collector().send(gpus=gpus(2), readings=readings([0, 1], 0, 600), events=[xid(5, 0, 119)])
    site.client.seal()
    site.send(readings=readings([0, 1], 600, 700, temperature=60) + readings(0, 0, 50, power=300_000))
    site.client.analyze()
    site.client.ack("gpu001", comment="kept", by="ada")
    return [site.data / name for name in ("collector.format", "fleetview.duckdb", "sealed")]


def archive(site):
    multi_site.fill(site.start_collector("--archive", site.folder / "archive", "--site", "east"), "east")
    site.client.analyze()
    site.client.silence("gpu010", duration="1h", comment="kept", by="ada")
    site.client.archive_sync()
    return [site.folder / "archive" / layout.ROOT]


def main():
    for name, make in ((migrations.format_version(), data_folder), (f"archive-{layout.FORMAT}", archive)):
        if not (sample := FORMATS / f"{name}.tar.xz").exists():
            with tempfile.TemporaryDirectory() as folder, FaultSite(folder) as site:
                paths = make(site)
                site.collector.stop()
                with tarfile.open(sample, "x:xz") as packed:
                    for path in paths:
                        packed.add(path, path.name)


if __name__ == "__main__":
    main()
