"""Why did a job die? Picks the fault that came first, rather than the one that was loudest."""

from fleetview_core import schemas
from fleetview_core.catalog import causes
from fleetview_core.util import times
from fleetview_core.util.times import Micros

# These slow a job or foretell trouble, and end none.
_HARMLESS = (
    causes.PCIE_DEGRADED,
    causes.CONTAINER_GPU_AT_RISK,
    causes.CONFIG_DRIFT,
    causes.THERMAL_OUTLIER,
    causes.STRAGGLER,
    causes.ERRORS_ACCELERATING,
    causes.UNUSUAL_BEHAVIOUR,
    causes.REPEAT_OFFENDER,
    causes.AVAILABILITY_DROP,
    causes.XID_RISE,
)


def choose(incidents: list[schemas.Incident], events: list[schemas.Event], since: Micros) -> schemas.Incident | None:
    """What began in the period outranks what was already open, and what can end a job outranks what seldom does."""
    logging = {event["host"] for event in events}

    def rank(incident: schemas.Incident) -> tuple[bool, bool, bool, str, bool]:
        began_before = times.from_iso(incident["opened"]) < since
        fatal = incident["severity"] == "critical" or incident["cause"] == causes.HOST_SILENT.id
        # A slowdown is critical, but the job runs on.
        fatal = fatal and incident["cause"] != causes.HW_SLOWDOWN.id
        quiet = began_before and logging.isdisjoint(incident["hosts"])
        return quiet, began_before, not fatal, incident["opened"], not incident["children"]

    harmless = {cause.id for cause in _HARMLESS}
    return min((one for one in incidents if one["cause"] not in harmless), key=rank, default=None)


def jobs_hit(fault: schemas.Incident, events: list[schemas.Event]) -> list[str]:
    """The jobs, or else the processes, that the fault's own lines name."""
    own = [
        e for e in events if e["host"] in fault["hosts"] and e["gpu"] in fault["gpus"] and e["ts"] >= fault["opened"]
    ]
    jobs = [f"{e['job']} ({e['user']})" if e["user"] else e["job"] or "" for e in own if e["job"]]
    return list(dict.fromkeys(jobs or [f"{e['process']} (pid {e['pid']})" for e in own if e["process"]]))[:5]
