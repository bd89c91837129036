"""The `fleetview` command. Each subcommand is imported only when it runs, which keeps the agent light."""

import importlib
from typing import Any

import click

from fleetview.support import options
from fleetview_core import __version__
from fleetview_core.util.errors import FleetviewError, suggestion
from fleetview_core.util.text import printable

# Each names a module of `fleetview.commands` that defines `command`.
COMMANDS = {
    "up": "up",
    "demo": "demo",
    "check": "check",
    "doctor": "doctor",
    "compat": "compat",
    "reload-check": "reload_check",
    "status": "status",
    "hosts": "hosts",
    "host": "host",
    "gpu": "gpu",
    "incidents": "incidents",
    "events": "events",
    "ack": "ack",
    "silence": "silence",
    "resolve": "resolve",
    "forget": "forget",
    "availability": "availability",
    "drift": "drift",
    "diff": "diff",
    "baseline": "baseline",
    "report": "report",
    "notify": "notify",
    "query": "query",
    "import": "import_files",
    "analyze": "analyze",
    "agent": "agent",
    "collector": "collector",
    "archive": "archive",
    "backup": "backup",
    "restore": "restore",
    "token": "token",
    "completion": "completion",
}


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"fleetview.commands.{COMMANDS[cmd_name]}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FleetviewError as error:
            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(printable(f"{error.strerror or error}: {error.filename or 'output'}")) from None


@click.group(cls=Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@options.at
@options.setting("theme", "--theme", metavar="dark|light", help="The dashboard's colours.")
@options.connection
@click.version_option(__version__, prog_name="fleetview")
@click.pass_context
def main(context: click.Context, at: str | None) -> None:
    """Can a job use this GPU right now? If not: why, since when, and who fixes it.

    With no command, opens the dashboard.

    \b
    Try it:   fleetview demo
    One host: fleetview up
    On call:  fleetview status

    Exit codes: 0 on success, 1 on an error, 2 on a wrong command line. `check`, `compat` and `drift --check` have
    their own.
    """
    if context.invoked_subcommand is None:
        from fleetview.support import dashboard

        sites, site, theme = options.multi_site_client(), options.flags().get("site"), options.settings().theme
        if sites:
            dashboard.open_sites(sites, site, theme, at)
        else:
            dashboard.open_or_print(options.client(), theme=theme, at=at)
    elif at:
        context.fail("Put --at after the command's name.")
