import time
from pathlib import Path
from typing import Any

import click

from fleetview.support import options
from fleetview_agent.app import control
from fleetview_agent.app.pause import LONGEST
from fleetview_core.util import folders, times
from fleetview_core.util.errors import FleetviewError

# Where the systemd unit keeps the agent's state.
SYSTEM_STATE = Path("/var/lib/fleetview-agent")
RELEASE_SECONDS = 70

_state = options.setting("agent.state", "--state", metavar="DIR", help="The agent's folder, for its spool.")
_finding_it = options.combined(_state, options.config)


@click.group("agent", invoke_without_command=True)
@options.setting(
    "url", "--collector", "--url", metavar="URL", help="Where to report.  [default: http://127.0.0.1:4318]"
)
@options.token_file
@options.ca_file
@options.setting("agent.host", "--host", metavar="NAME", help="The name to report.  [default: the host's own]")
@options.setting("agent.pool", "--pool", metavar="NAME", help="The group of like hosts that this one is in.")
@options.setting("agent.interval", "--interval", metavar="TIME", help="Time between readings.  [default: 10s]")
@_finding_it
@click.pass_context
def command(context: click.Context) -> None:
    """Report this host's GPUs to a collector.

    \b
    fleetview agent --collector http://monitor:4318 --token-file agent.token
    fleetview agent pause --for 30m
    """
    if context.invoked_subcommand:
        return
    from fleetview_agent.app import loop

    settings = options.settings()
    options.log_to_stderr()
    loop.run(settings)


@command.command()
@click.option("--for", "duration", default="30m", show_default=True, metavar="DURATION", help="Up to 7d.")
@_finding_it
def pause(duration: str) -> None:
    """Let go of the driver, for a reset, a MIG change or an upgrade.

    It returns once every handle is released. The time counts as maintenance, and the agent resumes by itself.
    """
    length, deadline = times.parse_length(duration), time.monotonic() + RELEASE_SECONDS
    if not 0 < length <= LONGEST:
        raise FleetviewError("A pause lasts from a second to 7 days.")
    state = _ask({"pause": length})
    while state["paused_until"] and not state["released"]:
        if time.monotonic() > deadline:
            stuck = ", ".join(map(str, state["stuck_workers"])) or "its CUDA probe"
            raise FleetviewError(f"Paused, but a process ({stuck}) is stuck in the driver. Only a reboot frees it.")
        time.sleep(0.05)
        state = _ask({})
    until = times.format_local(times.now() + length, times.now())
    click.echo(f"The agent has let go of the driver until {until}, or `fleetview agent resume`.")


@command.command()
@_finding_it
def resume() -> None:
    """End a pause."""
    was_paused = _ask({})["paused_until"]
    _ask({"pause": 0})
    click.echo("The agent is reading the GPUs again." if was_paused else "The agent was not paused.")


@command.command()
@options.as_json
@_finding_it
def status(as_json: bool) -> None:
    """The running agent's sources, spool and last delivery."""
    # Imported here, so that the agent itself does not hold them.
    from fleetview.support import output
    from fleetview_tui.render import hosts

    state = _ask({})
    if as_json:
        output.show_json(state)
    else:
        output.show(hosts.agent(state, times.now()))


def _ask(request: dict[str, Any]) -> dict[str, Any]:
    state = Path(options.settings().agent.state)
    return control.ask([state, SYSTEM_STATE] if state == folders.agent_state() else [state], request)
