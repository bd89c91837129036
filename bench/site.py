"""A real collector whose clock starts where the simulated fleet's past ends, however long ago that was prepared."""

import gzip
import http.client
import re
import time
from pathlib import Path

import duckdb

from bench import payloads, usage
from fleetview_core.catalog.metrics import METRICS
from fleetview_core.model import wire
from fleetview_core.util import times
from fleetview_core.util.times import SECOND
from tests.rig.programs import Site

# Ten minutes before the hour, so that the collector does not seal by itself during a short benchmark.
PRESENT = times.from_iso("2026-03-04T12:50:00Z")
LONGEST_WAIT_SECONDS = 300


class BenchSite(Site):
    def start_clock(self, at=PRESENT, slower=1):
        """For each program that is started from now on."""
        self._at, self.started = at, time.monotonic()
        self.environment |= {
            "PYTHONPATH": str(Path(__file__).with_name("startup")),
            "BENCH_CLOCK": f"{time.time_ns()} {at * 1000} {slower}",
            "BENCH_THREADS": str(self.folder / "threads"),
        }
        return self

    def now(self):
        return self._at + round((time.monotonic() - self.started) * SECOND)

    @property
    def pid(self):
        return self.collector.process.pid

    def cpu_by_part(self):
        named = re.findall(r"^(\d+) (.+?)(?:_\d+)?$", (self.folder / "threads").read_text(), re.MULTILINE)
        return usage.cpu_by_part(self.pid, {int(thread): name for thread, name in named})

    def post_logs(self, request):
        """Tries until it is acknowledged."""
        headers = {"Content-Type": wire.PROTOBUF, "Content-Encoding": "gzip"}
        body, deadline = gzip.compress(request, 1), time.monotonic() + LONGEST_WAIT_SECONDS
        headers["Authorization"] = f"Bearer {self.token('agent')}"
        while time.monotonic() < deadline:
            connection = http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=LONGEST_WAIT_SECONDS)
            try:
                connection.request("POST", wire.LOGS_PATH, body, headers)
                if (answer := connection.getresponse()).status == 200:
                    return
                assert answer.status in (429, 503), answer.read()
                time.sleep(int(answer.getheader("Retry-After", "1")))
            except ConnectionError:
                time.sleep(0.02)
            finally:
                connection.close()
        raise TimeoutError("the collector did not acknowledge")

    def seconds_to_incident(self, host):
        """From sending the host's Xid 79 until the API lists its incident."""
        host.fall_off_the_bus(self.now())
        request, began = payloads.logs(host.take()), time.monotonic()
        self.post_logs(request)
        while not any(one["cause"] == "gpu-lost" for one in self.client.incidents(hosts=host.name)):
            assert time.monotonic() - began < LONGEST_WAIT_SECONDS, f"{host.name} has no incident"
            time.sleep(0.05)
        return time.monotonic() - began

    def sealed_files(self):
        return [str(path) for path in self.data.glob("*/*/*.parquet") if ".rollup" not in path.name]

    def check_stored(self, points):
        self.client.seal()
        counts = " + ".join(f"count({metric.key})" for metric in METRICS)
        [(stored,)] = duckdb.execute(f"SELECT {counts} FROM read_parquet(?)", [self.sealed_files()]).fetchall()
        assert stored == points, f"fleetview stored {stored:,} of {points:,} points"
