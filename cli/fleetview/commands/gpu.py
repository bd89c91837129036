import click

from fleetview.support import options, output
from fleetview_tui.render import history


@click.command("gpu")
@click.argument("name", metavar="GPU")
@click.option("--history", "everything", is_flag=True, help="Show every incident and log line, not only the latest.")
@options.as_json
@options.connection
def command(name: str, everything: bool, as_json: bool) -> None:
    """Show one GPU's history, on every host that it has been in.

    Name the GPU by its UUID (the start is enough), its serial number, HOST:INDEX or HOST:PCI_ADDRESS. With --history,
    the output is complete enough to attach to a vendor's return request.

    \b
    fleetview gpu gpu017:3
    fleetview gpu 1654922006536 --history > return.txt
    """
    gpu = options.client().gpu(name)
    if as_json:
        output.show_json(gpu)
    else:
        output.show(history.gpu_history(gpu, everything), wrap=not everything)
