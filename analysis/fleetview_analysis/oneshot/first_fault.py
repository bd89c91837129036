"""Why did a job die? Picks the fault that came first, rather than the one that was loudest."""

from fleetview_core import schemas
from fleetview_core.catalog.causes import CAUSES, JobEffect
from fleetview_core.util import times
from fleetview_core.util.times import Micros


def choose(incidents: list[schemas.Incident], events: list[schemas.Event], since: Micros) -> schemas.Incident | None:
    """What began in the period outranks what was already open, and what can end a job outranks what seldom does."""
    logging = {event["host"] for event in events}

    def rank(incident: schemas.Incident) -> tuple[bool, bool, bool, str, bool]:
        began_before = times.from_iso(incident["opened"]) < since
        effect = _effect(incident)
        fatal = effect == JobEffect.ENDS or (effect, incident["severity"]) == (JobEffect.ENDS_IF_CRITICAL, "critical")
        quiet = began_before and logging.isdisjoint(incident["hosts"])
        return quiet, began_before, not fatal, incident["opened"], not incident["children"]

    suspects = (one for one in incidents if _effect(one) != JobEffect.NONE)
    return min(suspects, key=rank, default=None)


def _effect(incident: schemas.Incident) -> JobEffect:
    """A later release's collector may name a cause that this one does not know."""
    return CAUSES[incident["cause"]].job_effect if incident["cause"] in CAUSES else JobEffect.ENDS_IF_CRITICAL


def jobs_hit(fault: schemas.Incident, events: list[schemas.Event]) -> list[str]:
    """The jobs, or else the processes, that the fault's own lines name."""
    own = [
        e for e in events if e["host"] in fault["hosts"] and e["gpu"] in fault["gpus"] and e["ts"] >= fault["opened"]
    ]
    jobs = [f"{e['job']} ({e['user']})" if e["user"] else e["job"] or "" for e in own if e["job"]]
    return list(dict.fromkeys(jobs or [f"{e['process']} (pid {e['pid']})" for e in own if e["process"]]))[:5]
