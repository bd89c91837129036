import click

from fleetview.support import options, output
from fleetview_core.util import hostlists
from fleetview_tui.render.common import plain


@click.command("ack")
@click.argument("targets", metavar="ID|HOSTS...", nargs=-1, required=True, shell_complete=options.complete_host)
@options.cause
@options.author_and_comment
@options.as_json
@options.connection
def command(targets: tuple[str, ...], cause: str | None, comment: str, by: str | None, as_json: bool) -> None:
    """Say that you are on an incident, or on all those of some hosts.

    It stays open. The acknowledgement lapses if the incident gets worse.

    \b
    fleetview ack gpu017 -m "ticket 4711"
    fleetview ack 3f9c2a
    """
    done = options.client().ack(*targets, cause=cause, comment=comment, by=by)
    if as_json:
        output.show_json(done)
    else:
        lines = (f"Acknowledged {one['cause']} on {hostlists.abridged(one['hosts'])}." for one in done["incidents"])
        output.show(*map(plain, lines))
