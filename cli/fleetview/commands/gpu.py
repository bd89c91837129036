import click

from fleetview.support import options, output
from fleetview_tui.render import history


@click.command("gpu")
@click.argument("name", metavar="UUID")
@click.option("--history", "everything", is_flag=True, help="Every incident and log line, not only the latest.")
@options.as_json
@options.connection
def command(name: str, everything: bool, as_json: bool) -> None:
    """One card and its past on every host, fit for a vendor return.

    Name it by its UUID (or the start of it), its serial number, HOST:INDEX or HOST:PCI.

    \b
    fleetview gpu gpu017:3
    fleetview gpu 1654922006536 --history > return.txt
    """
    card = options.client().gpu(name)
    if as_json:
        output.show_json(card)
    else:
        output.show(history.card(card, everything), wrap=not everything)
