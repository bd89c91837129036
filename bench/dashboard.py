"""The dashboard on a terminal, over a large simulated fleet that keeps reporting.

python -m bench.dashboard [MINUTES]
"""

import json
import math
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from bench import old_fleet
from bench.senders import Senders, record
from bench.terminal import Terminal
from tests.rig.programs import COMMAND, cpu_seconds

GPUS = 16_384

# Each key, what shows that it was taken, and what shows that the new screen has its data.
TOUR = (
    ("2", "Sort", "worst first"),
    *[("j", "›", None)] * 6,
    ("\r", "Hosts › gpu", "CUDA in"),
    *[("j", "›", None)] * 2,
    ("\r", "› GPU", "Temperature"),
    ("2", "Sort", "worst first"),
    *[("k", "›", None)] * 6,
    ("3", "Closed", "open incident"),
    *[("j", "›", None), ("k", "›", None)] * 2,
    ("4", "Filter", "Meaning"),
    ("5", "Compare", "by pool"),
    ("6", "Group", "GPU-hours lost"),
    ("?", "This screen", None),
    ("?", "Group", None),
    ("1", "Map", "% of GPUs usable"),
    ("[", "to ", " AT "),
    ("n", "to now", "data "),
)


def resident_mib(process):
    return round(int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024, 1)


def measure(site, minutes):
    first_paints, start_cpu, keys, key_cpu, filled, memory = [], [], [], [], [], []
    for _ in range(5):
        with Terminal(COMMAND, site.environment) as terminal:
            first_paints.append(terminal.seconds_until(f"of {GPUS:,} GPUs usable", "gpu-lost")[-1])
            start_cpu.append(cpu_seconds(terminal.process))
    with Terminal(COMMAND, site.environment) as terminal:
        terminal.seconds_until("gpu-lost")
        end = time.monotonic() + minutes * 60
        while time.monotonic() < end:
            for key, taken, loaded in TOUR:
                terminal.watch(0.3)
                terminal.press(key)
                seconds = terminal.seconds_until(*filter(None, (taken, loaded)))
                keys.append(seconds[0])
                key_cpu.append(terminal.cpu_until[0])
                filled += seconds[1:]
            memory.append(resident_mib(terminal.process))
    return {
        "gpus": GPUS,
        "first_paint_s": {"median": round(statistics.median(first_paints), 2), "max": round(max(first_paints), 2)},
        "first_paint_cpu_s": statistics.median(start_cpu),
        "keys": len(keys),
        "key_ms": {f"p{n}": round(1000 * np.percentile(keys, n)) for n in (50, 95, 100)},
        "key_cpu_ms": {f"p{n}": round(1000 * np.percentile(key_cpu, n)) for n in (50, 95, 100)},
        "new_screen_filled_ms": {f"p{n}": round(1000 * np.percentile(filled, n)) for n in (50, 95, 100)},
        "rss_mib_by_tenth": [max(part) for part in map(list, np.array_split(memory, 10)) if part],
    }


def main(minutes=10):
    recordings = record(GPUS, math.ceil(minutes) + 3)
    with old_fleet.copied(GPUS, days=10, minutes=5) as site:
        site.start_clock().start_collector()
        with Senders(site.url, site.token("agent"), recordings, site.started) as senders:
            site.client.analyze()
            senders.wait_until_caught_up()
            print(json.dumps(measure(site, minutes)))


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
