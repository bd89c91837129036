"""A made-up kind of component, written as a new kind would be: a catalogue entry and a rule.

`python -m tests.rig.fans ARGUMENTS` runs fleetview as if both were in its source.
"""

from fleetview_core.catalog.causes import CAUSES, Cause, Owner, Remedy, Severity
from fleetview_core.catalog.components import KINDS, ComponentKind
from fleetview_core.catalog.metrics import CELSIUS, NUMBER, Metric, Unit, Use

FAN = ComponentKind(
    "fan",
    "fan",
    (
        Metric("stopped", "stopped", "Stopped (0 or 1)", "fleetview.fan.stopped", NUMBER, uses=Use.SIGNAL),
        Metric("speed", "speed_rpm", "Speed", "hw.fan.speed", Unit("rpm")),
        # GPUs have a metric of this wire name too.
        Metric("temperature", "temperature_celsius", "Temperature", "hw.temperature", CELSIUS, uses=Use.EVIDENCE),
    ),
    view="fans",
)
FAN_STOPPED = Cause(
    "fan-stopped",
    "A fan has stopped",
    Owner.HARDWARE,
    Severity.CRITICAL,
    Remedy.INSPECT,
    "Replace it.",
    "When it turns.",
)


def main():
    KINDS[FAN.name], CAUSES[FAN_STOPPED.id] = FAN, FAN_STOPPED
    # Only now, since other modules read the catalogue when they are imported.
    import fleetview.main
    from fleetview_analysis.rules import conditions
    from fleetview_analysis.rules.registry import RULES

    def faults(history, fan, runs):
        for period in conditions.find(history, runs, conditions.flag("stopped")):
            yield period.fault(FAN_STOPPED, "it has stopped", f"It was at {period.bad[0].at_first['temperature']} °C")

    RULES[FAN.name] = (faults,)
    fleetview.main.main()


if __name__ == "__main__":
    main()
