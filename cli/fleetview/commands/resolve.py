import click

from fleetview.support import options, output
from fleetview_core import schemas
from fleetview_core.util import hostlists
from fleetview_core.util.text import printable
from fleetview_tui.render import common
from fleetview_tui.render.common import plain


@click.command("resolve")
@click.argument("targets", metavar="ID|HOSTS...", nargs=-1, required=True, shell_complete=options.complete_host)
@options.cause
@options.author_and_comment
@options.as_json
@options.connection
def command(targets: tuple[str, ...], cause: str | None, comment: str, by: str | None, as_json: bool) -> None:
    """Close an incident after you have fixed its cause.

    Give an incident's id, or hosts to resolve all of their open incidents. An incident that comes only from the
    driver's log closes at once. One that the GPU's readings still show stays open, and the exit code is then 1. This
    needs the operator token.

    \b
    fleetview resolve gpu017 -m "reseated GPU 3"
    fleetview resolve 'gpu[001-008]' --cause gsp-timeout
    """
    done = options.client().resolve(*targets, cause=cause, comment=comment, by=by)
    if as_json:
        output.show_json(done)
    elif not done["incidents"]:
        click.echo(printable(f"No {f'{cause} ' if cause else ''}incident is open on {', '.join(targets)}."))
    else:
        output.show(*(plain(_outcome(one)) for one in done["incidents"]))
    if any(one["state"] == "open" for one in done["incidents"]):
        raise click.exceptions.Exit(1)


def _outcome(incident: schemas.Incident) -> str:
    if incident["state"] == "open":
        return common.still_open(incident)
    return f"Resolved {incident['cause']} on {hostlists.abridged(incident['hosts'])}."
