"""The same simulated agents' requests into a collector with a past, and into VictoriaMetrics.

The collector is measured in a steady state, and then while it seals every reading that it has.
"""

import argparse
import json
import sys
import tempfile
import time

from bench import old_fleet, usage
from bench.senders import INTERVAL, STEPS_A_MINUTE, Senders, record
from bench.terminal import Terminal
from bench.victoria import Victoria, program
from tests.rig.programs import COMMAND

# VictoriaMetrics is waited for through these first, or it would still be behind with its index when measured.
INDEXING_STEPS = 2
# Faults make fewer than this share of the GPUs unusable.
MOST_UNUSABLE = 0.01
NOT_LIKE_FOR_LIKE = """Not like for like: VictoriaMetrics indexes any label, and acknowledges before it writes to disk.
fleetview has a fixed schema, acknowledges what is on disk, and also analyses and serves a dashboard meanwhile."""


class Window:
    """A store's work from now until `close`, with the senders going on."""

    def __init__(self, pid, senders, memory):
        self._pid, self._senders, self._memory = pid, senders, memory
        self.began, *self._before = self._counts()

    def close(self):
        self.ended, *after = self._counts()
        self.cpu, self.points, self._refusals = (b - a for a, b in zip(self._before, after, strict=True))
        self.seconds, self._peak = self.ended - self.began, self._memory.peak(self.began)

    def figures(self):
        return {
            "seconds": round(self.seconds),
            "cpu_seconds": round(self.cpu, 1),
            "ack_ms": self._senders.ack_ms(self.began, self.ended),
            "refusals": self._refusals,
            **self._peak,
        }

    def _counts(self):
        return time.monotonic(), usage.cpu_seconds(self._pid), self._senders.points, self._senders.refusals


def fleetview(options, recordings):
    past = sum(one.points for one in recordings) * options.past * STEPS_A_MINUTE
    with old_fleet.copied(options.gpus, options.days, options.past) as site:
        site.start_clock().start_collector()
        with (
            usage.Memory(site.pid) as memory,
            Terminal(COMMAND, site.environment) as dashboard,
            Senders(site.url, site.token("agent"), recordings, site.started) as senders,
        ):
            dashboard.watch(INTERVAL)
            site.client.analyze()
            senders.wait_until_caught_up(dashboard.watch)
            parts, steady = site.cpu_by_part(), Window(site.pid, senders, memory)
            dashboard.watch(options.minutes * 60)
            steady.close()
            print("Before the seal:", steady.points, "points,", json.dumps(steady.figures()), file=sys.stderr)
            parts, was_sealed = site.cpu_by_part() - parts, bool(site.sealed_files())
            seal, unsealed = Window(site.pid, senders, memory), past + senders.points
            dashboard.watch_during(site.client.seal)
            seal.close()
            status = site.client.status()
            assert dashboard.process.poll() is None, "the dashboard ended"
        # The seal's own cost is what it added to the steady state's.
        sealing = max(0, seal.cpu - steady.cpu / steady.points * seal.points)
        result = {
            "points_per_cpu_second": round(1 / (steady.cpu / steady.points + sealing / unsealed)),
            "warm_up": {"seconds": round(steady.began - site.started), "ack_ms": senders.ack_ms(0, steady.began)},
            "steady": steady.figures()
            | {"cpu_seconds_by_part": {name: round(spent, 1) for name, spent in parts.most_common() if spent >= 0.05}},
            "seal": seal.figures() | {"points": unsealed, "own_cpu_seconds": round(sealing, 1)},
            **memory.peak(),
        }
        print("fleetview:", json.dumps(result), flush=True)
        assert not was_sealed, "the collector sealed by itself first; give it a shorter past"
        assert status["gpus"]["available"] >= (1 - MOST_UNUSABLE) * options.gpus, status["gpus"]
        assert not status["collector_errors"], status["collector_errors"]
        site.check_stored(past + senders.points)
    return result


def victoria_metrics(options, recordings):
    """Each end of the measurement is a flush, so no work is left uncounted."""
    with (
        tempfile.TemporaryDirectory() as folder,
        Victoria(folder) as victoria,
        usage.Memory(victoria.process.pid) as memory,
    ):
        for step in range(INDEXING_STEPS):
            Senders(victoria.intake, None, recordings, steps=[step]).finish()
            victoria.flush()
        steps = range(INDEXING_STEPS, len(recordings[0].steps))
        with Senders(victoria.intake, None, recordings, steps=steps) as senders:
            senders.wait_until_caught_up()
            victoria.flush()
            steady = Window(victoria.process.pid, senders, memory)
            time.sleep(options.minutes * 60)
            victoria.flush()
            steady.close()
        result = {"points_per_cpu_second": round(steady.points / steady.cpu), "steady": steady.figures()}
        print("VictoriaMetrics:", json.dumps(result), flush=True)
        victoria.check_stored(INDEXING_STEPS * sum(one.points for one in recordings) + senders.points)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", type=int, nargs="?", default=16_384)
    parser.add_argument("--minutes", type=int, default=2, help="of steady state to measure")
    parser.add_argument("--days", type=int, default=365, help="of history")
    parser.add_argument("--past", type=int, default=old_fleet.WHOLE_HOUR, help="minutes of unsealed readings")
    parser.add_argument("--spare", type=int, default=4, help="minutes of requests for the warm-up and the seal")
    parser.add_argument("--alone", action="store_true", help="without VictoriaMetrics")
    options = parser.parse_args()
    if not options.alone:
        program()
    recordings = record(options.gpus, options.minutes + options.spare)
    ours = fleetview(options, recordings)
    result = {"gpus": options.gpus, "hosts": len(recordings), "history_days": options.days}
    result |= {key: ours[key] for key in ("points_per_cpu_second", "pss_mib")}
    result |= {"ack_p99_ms": ours["steady"]["ack_ms"]["p99"], "seal_ack_p99_ms": ours["seal"]["ack_ms"]["p99"]}
    if not options.alone:
        theirs = victoria_metrics(options, recordings)
        result["ratio_to_victoriametrics"] = round(ours["points_per_cpu_second"] / theirs["points_per_cpu_second"], 2)
        print(NOT_LIKE_FOR_LIKE, file=sys.stderr)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
