"""Replays the InfiniteHBD fault trace through a real collector: python -m bench.availability_trace [TRACE].

The trace holds no metrics, so this measures the accounting and not detection. Each node is one GPU whose CUDA check
fails while the trace has it down.
"""

import json
import math
import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from fleetview_agent.export.telemetry import Encoder
from fleetview_analysis.model import periods
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts, Reading
from fleetview_core.util.times import DAY, MINUTE, from_iso, to_iso
from tests.rig.served import Served

# The trace lists only the nodes that failed.
NODES = 400
START = from_iso("2024-03-01T00:00:00Z")


def outages(events):
    """By node: the times at which at least one fault was open."""
    began, found = defaultdict(list), defaultdict(list)
    for event in sorted(events, key=lambda event: (event["event_time"], event["event_type"] != "fault_start")):
        node, at = event["node_id"], START + round(event["event_time"] * DAY)
        if event["event_type"] == "fault_start":
            began[node].append(at)
        else:
            found[node].append((began[node].pop(), at))
    return {node: [(start, end) for start, end in periods.union(times) if start < end] for node, times in found.items()}


def request(node, down, end):
    """Each stretch is read at an interval of its own, so that a year needs few readings and loses no precision."""
    _, up = periods.split([(START, end)], down)
    body = b""
    for first, last, works in [(*period, 1) for period in up] + [(*period, 0) for period in down]:
        count = max(2, math.ceil((last - first) / DAY))
        step = (last - first) // count
        readings = [Reading(f"GPU-{node}", first + n * step, {"cuda_available": works}) for n in range(count)]
        body += Encoder(HostFacts(node, interval=step), START).metrics(readings)
    return body


def replay(trace):
    events = json.loads(trace.read_text())
    end, down = START + round(max(event["event_time"] for event in events) * DAY), outages(events)
    nodes = {**down, **{f"healthy-{number}": [] for number in range(NODES - len(down))}}
    with tempfile.TemporaryDirectory() as folder, Served(Path(folder)) as served:
        for node, times in nodes.items():
            response = served.request("POST", wire.METRICS_PATH, request(node, times, end))
            assert (response.status, response.body) == (200, b"")
        incidents = served.incidents(all=True)
        found = served.client.availability(since=to_iso(START), until=to_iso(end))
    covered = defaultdict(list)
    for incident in (one for one in incidents if one["cause"] == "cuda-unavailable"):
        covered[incident["hosts"][0]].append(
            (from_iso(incident["opened"]), from_iso(incident["closed"] or to_iso(end)))
        )
    long = [(node, period) for node, times in down.items() for period in times if period[1] - period[0] >= 5 * MINUTE]
    return {
        "availability_percent": round(100 * found["availability"], 4),
        "unknown_seconds": found["unknown_seconds"],
        "outages_of_5_minutes": len(long),
        "covered_by_an_incident": sum(not periods.split([one], periods.union(covered[node]))[1] for node, one in long),
        "drops": sum(one["cause"] == "availability-drop" for one in incidents),
        "mttr_hours": round(found["mttr_seconds"] / 3600, 1),
    }


if __name__ == "__main__":
    corpus = os.environ.get("FLEETVIEW_CORPUS")
    if not (corpus or sys.argv[1:]):
        print("Skipped: name InfiniteHBD's fault_trace.json, or set FLEETVIEW_CORPUS.")
    else:
        default = Path(corpus or "", "fleet-traces/infinitehbd/fault_trace.json")
        print(json.dumps(replay(Path(sys.argv[1]) if sys.argv[1:] else default)))
