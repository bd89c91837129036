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
    """Acknowledge an incident, to show that you are on it.

    Give an incident's id (its first four characters are enough), or hosts to acknowledge all of their open incidents.
    The incident stays open. The acknowledgement ends if the incident becomes more severe or spreads to another GPU or
    host. This needs the operator token.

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
