"""How incidents relate: which is worse, which is whose parent, and when a parent stands in for its child."""

from collections.abc import Mapping

from fleetview_analysis.model.incidents import FLEET, Incident
from fleetview_core.catalog.causes import AVAILABILITY_DROP, Owner
from fleetview_core.util.times import Micros


def worst_first(incident: Incident) -> tuple[int, bool, bool, Micros]:
    return -incident.severity.rank, incident.owner == Owner.APPLICATION, incident.host != FLEET, -incident.opened


def parents(incidents: Mapping[str, Incident]) -> dict[str, str]:
    """By id, each child's parent. Of several, that is an outage before any other, and then the latest."""
    ordered = sorted(
        (one.cause == AVAILABILITY_DROP.id, one.opened, key) for key, one in incidents.items() if one.children
    )
    return {child: key for *_, key in ordered for child in incidents[key].children if child in incidents}


def inhibits(parent: Incident, child: Incident) -> bool:
    """Whether the parent is alerted on and acknowledged in place of the child.

    A child with another cause than most has another fix, so it counts by itself. Hosts that fail together from
    assorted causes are still one page.
    """
    return parent.common_cause in (None, child.cause)


def inhibitors(incidents: Mapping[str, Incident]) -> dict[str, str]:
    """By id, the parent of each child that its parent inhibits."""
    return {child: key for child, key in parents(incidents).items() if inhibits(incidents[key], incidents[child])}


def summarised(incidents: Mapping[str, Incident]) -> set[str]:
    """The children that `status` and `/metrics` leave out, because their parent gives their cause and their fix."""
    return {child for child, key in inhibitors(incidents).items() if incidents[key].common_cause}
