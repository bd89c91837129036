"""False alarms on a simulated healthy fleet: `python -m bench.anomaly_week [SEED [GPUS [DAYS]]]`."""

import json
import sys
from collections import Counter

from fleetview_analysis.anomalies.scan import find_anomalies
from fleetview_core.util.times import from_iso
from tests.rig.workloads import Fleet


def main(seed=1001, gpus=1024, days=7):
    fleet = Fleet(gpus, seed)
    incidents = find_anomalies(fleet.frames(from_iso("2026-03-02T00:00:00Z"), days * 24 * 60), fleet.inventory)
    for incident in incidents:
        print(f"{incident.severity} {incident.cause} on {incident.host}: {incident.summary}")
    found = Counter(incident.severity for incident in incidents)
    figures = {"simulated_gpu_days": gpus * days, "seed": seed}
    figures |= {f"false_{severity}": found[severity] for severity in ("critical", "warning", "info")}
    print(json.dumps(figures | {"false_warnings_per_1000_gpu_days": round(1000 * found["warning"] / gpus / days, 2)}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
