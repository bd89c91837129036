import click

from fleetview.support import options, output
from fleetview_core.util import hostlists
from fleetview_tui.render.common import plain


@click.command("forget")
@click.argument("hosts", nargs=-1, required=True, shell_complete=options.complete_host)
@click.option("--gpu", metavar="INDEX|PCI|UUID", help="Forget only this GPU, which has been removed from the host.")
@options.author_and_comment
@options.as_json
@options.connection
def command(hosts: tuple[str, ...], gpu: str | None, comment: str, by: str | None, as_json: bool) -> None:
    """Stop expecting a retired host or a removed GPU.

    Its incidents close and its history stays. If it reports again, fleetview watches it again. You can also give the
    host name of an imported recording, to hide it. This needs the operator token.

    \b
    fleetview forget 'gpu[001-004]' -m "returned to the lessor"
    fleetview forget gpu017 --gpu 3
    """
    done = options.client().forget(*hosts, gpu=gpu, comment=comment, by=by)
    if as_json:
        output.show_json(done)
    else:
        names = hostlists.abridged([host for action in done["actions"] for host in action["hosts"]])
        output.show(plain(f"Forgot {f'GPU {gpu} of ' if gpu else ''}{names}. The history stays."))
