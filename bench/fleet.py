"""A large simulated fleet, written straight into a collector's store so that a benchmark need not wait for it."""

import numpy as np

from fleetview.demo.hosts import H100, SimulatedHost
from fleetview_collector.model.batch import COLUMN, IngestBatch, Rows
from fleetview_core.model.facts import DEFAULT_INTERVAL, NO_GPU, HostFacts
from fleetview_core.util.times import DAY, HOUR, MINUTE

# Hosts replay the readings of this many simulated ones.
PATTERNS, PATTERN_STEPS = 64, 540
_KEPT_BY_OLD_READINGS = [COLUMN[key] for key in ("driver_state", "cuda_available", "nvml_error")]


class LargeFleet:
    def __init__(self, hosts, seed=1):
        self.hosts = [SimulatedHost(f"gpu{number:05}", H100, seed) for number in range(hosts)]
        self._random = np.random.default_rng(seed)
        self._patterns = [self._pattern(SimulatedHost(f"pattern{n}", H100, seed)) for n in range(PATTERNS)]
        self._steps = 0

    @staticmethod
    def _pattern(host):
        values = np.full((PATTERN_STEPS, len(host.cards) + 1, len(COLUMN)), np.nan)
        for step in range(PATTERN_STEPS):
            for row, reading in enumerate(host.read(step * DEFAULT_INTERVAL)):
                for key, value in reading.values.items():
                    values[step, row, COLUMN[key]] = value
        return values

    def values(self, host, step):
        """A row for each of its GPUs, and one for its heartbeat."""
        return self._patterns[host % PATTERNS][step % PATTERN_STEPS]

    def described(self, at):
        for host in self.hosts:
            host.describe(at)
        return self.pending()

    def pending(self):
        found = [IngestBatch(host.pending) for host in self.hosts if host.pending != host.blank()]
        for host in self.hosts:
            host.pending = host.blank()
        return found

    def trouble(self, since, until):
        """Each day a tenth of the hosts run a buggy job, and one in fifty has a fault that a reboot mends."""
        for rate, is_fault in ((0.1, False), (0.02, True)):
            for _ in range(self._random.poisson(rate * len(self.hosts) * (until - since) / DAY)):
                host, at = self._random.choice(self.hosts), int(self._random.integers(since, until))
                gpu = int(self._random.integers(len(host.cards)))
                if is_fault:
                    host.xid(at, gpu, 119, "pid=7, name=python, Timeout waiting for RPC response from GSP")
                    host.boot(min(until, at + HOUR))
                else:
                    host.xid(at, gpu, 31, f"pid=7, name=job{at % 1000}, Ch 00000008", count=20)
        return self.pending()

    def old_readings(self, since, until, every):
        """Sparse, and without the metrics that would only make the store large."""
        times = np.arange(since, until, every)
        values = np.full((len(times), *self._patterns[0].shape[1:]), np.nan)
        values[:, :, _KEPT_BY_OLD_READINGS] = self._patterns[0][0][:, _KEPT_BY_OLD_READINGS]
        return [self._delivery(host, times, values, every) for host in self.hosts]

    def minute(self, since):
        """Every host's full readings, 10 s apart."""
        return self._played(since, MINUTE, self.hosts)

    def hour(self, since, hosts):
        return self._played(since, HOUR, self.hosts[:hosts])

    def _played(self, since, length, hosts):
        times = np.arange(since, since + length, DEFAULT_INTERVAL)
        steps, self._steps = np.arange(self._steps, self._steps + len(times)), self._steps + len(times)
        played = [pattern[steps % PATTERN_STEPS] for pattern in self._patterns]
        return [self._delivery(h, times, played[n % PATTERNS], DEFAULT_INTERVAL) for n, h in enumerate(hosts)]

    @staticmethod
    def _delivery(host, times, values, interval):
        gpus = (*(card.identity.id for card in host.cards), NO_GPU)
        rows = Rows(
            gpus,
            np.tile(np.arange(len(gpus)), len(times)),
            np.repeat(times, len(gpus)),
            values.reshape(-1, len(COLUMN)),
        )
        return IngestBatch(HostFacts(host.name, host.model.pool, interval=interval, simulated=True), rows)


class DistinctFleet(LargeFleet):
    """Each host has noise of its own, so that a store cannot compress one host by another. Ask for steps in order."""

    def values(self, host, step):
        values = np.full(self._patterns[0].shape[1:], np.nan)
        for row, reading in enumerate(self.hosts[host].read(step * DEFAULT_INTERVAL)):
            values[row, [COLUMN[key] for key in reading.values]] = list(reading.values.values())
        return values
