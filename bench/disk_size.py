"""The bytes that a point takes in fleetview and in VictoriaMetrics, over a whole hour, which a sealed file holds."""

import gzip
import json
import tempfile
import urllib.request
from pathlib import Path

import duckdb

from bench import old_fleet, payloads
from bench.fleet import DistinctHost, LargeFleet, step_at
from bench.site import PRESENT, BenchSite
from bench.victoria import Victoria
from fleetview_core.model import wire
from fleetview_core.util.times import HOUR

GPUS, STEPS_A_REQUEST = 512, 30


def flood(url, requests, **headers):
    headers |= {"Content-Type": wire.PROTOBUF, "Content-Encoding": "gzip"}
    for body in requests:
        urllib.request.urlopen(urllib.request.Request(url, body, headers)).close()


def main():
    fleet, start, requests, sent = LargeFleet(GPUS, DistinctHost), PRESENT // HOUR * HOUR - HOUR, [], 0
    for first in range(step_at(start), step_at(start + HOUR), STEPS_A_REQUEST):
        for host in fleet.hosts:
            own, points = payloads.metrics(host, range(first, first + STEPS_A_REQUEST))
            requests.append(gzip.compress(b"".join(own), 1))
            sent += points * len(own)
    with tempfile.TemporaryDirectory() as folder, BenchSite(folder) as site:
        old_fleet.write(site.data, fleet, days=0, minutes=0, until=start)
        site.start_clock(start + HOUR).start_collector()
        flood(site.url + wire.METRICS_PATH, requests, Authorization=f"Bearer {site.token('agent')}")
        site.check_stored(sent)
        # Rollups count too.
        ours = sum(path.stat().st_size for path in site.data.glob("*/*/*.parquet")) / sent
        columns = duckdb.execute(
            "SELECT path_in_schema, sum(total_compressed_size) FROM parquet_metadata(?) GROUP BY 1 ORDER BY 2 DESC",
            [site.sealed_files()],
        ).fetchmany(10)
        with Victoria(Path(folder, "victoria")) as victoria:
            flood(victoria.intake, requests)
            victoria.flush()
            victoria.merge()
            victoria.check_stored(sent)
            data, index = (victoria.total(f'vm_data_size_bytes{{type="{part}/') for part in ("storage", "indexdb"))
    sizes = {"fleetview": ours, "victoriametrics": data / sent, "victoriametrics_index": index / sent}
    sizes = {name: round(size, 2) for name, size in sizes.items()}
    print(json.dumps({"points": sent, "bytes_per_point": sizes, "bytes_of_largest_columns": dict(columns)}))


if __name__ == "__main__":
    main()
