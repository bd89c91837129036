import click

from fleetview.support import options, output
from fleetview_core import schemas
from fleetview_core.util import hostlists
from fleetview_tui.render import common
from fleetview_tui.render.common import plain


@click.command("resolve")
@click.argument("targets", metavar="ID|HOSTS...", nargs=-1, required=True, shell_complete=options.complete_host)
@options.cause
@options.author_and_comment
@options.as_json
@options.connection
def command(targets: tuple[str, ...], cause: str | None, comment: str, by: str | None, as_json: bool) -> None:
    """Say that an incident is mended, or all those of some hosts.

    What the driver logged closes at once. What the readings still show stays open, and the exit code is then 1.

    \b
    fleetview resolve gpu017 -m "reseated GPU 3"
    fleetview resolve 'gpu[001-008]' --cause gsp-timeout
    """
    done = options.client().resolve(*targets, cause=cause, comment=comment, by=by)
    if as_json:
        output.show_json(done)
    elif not done["incidents"]:
        click.echo(f"No {cause or 'incident'} is open there.")
    else:
        output.show(*(plain(_outcome(one)) for one in done["incidents"]))
    if any(one["state"] == "open" for one in done["incidents"]):
        raise click.exceptions.Exit(1)


def _outcome(incident: schemas.Incident) -> str:
    if incident["state"] == "open":
        return common.still_open(incident)
    return f"Resolved {incident['cause']} on {hostlists.abridged(incident['hosts'])}."
