import sys
from pathlib import Path

import click

from fleetview.support import options, output, results
from fleetview_analysis.oneshot import doctor
from fleetview_core.catalog.xids import XidTable
from fleetview_core.parsers import files
from fleetview_core.parsers.paste import paste
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError


@click.command("doctor")
@click.argument("names", nargs=-1, metavar="[FILE]...")
@options.as_json
@options.config
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Find the cause of a GPU problem in pasted logs, tracebacks and tool output.

    It reads standard input if you give no FILE, or give -. Several files are read as one report. Nothing leaves this
    machine.

    \b
    fleetview doctor ticket.txt
    kubectl logs POD | fleetview doctor
    """
    settings = options.settings()
    if not names and sys.stdin.isatty():
        click.echo("Paste the text, then press Ctrl-D.", err=True)
    text = "\n\n".join(map(read_input, names or ["-"]))
    result = doctor.judge(paste.read(text, times.now()), XidTable(settings.xid, settings.sxid))
    if as_json:
        output.show_json(result)
        return
    first = result["findings"][0] if result["findings"] else None
    if first and first["confidence"] == "possible":
        click.echo("Not sure. The likely causes:")
    else:
        click.echo(
            f"Problem: {first['cause']}"
            if first
            else "Healthy."
            if result["verdict"] == "healthy"
            else "Cannot tell from this."
        )
    results.show_details(result)


def read_input(name: str) -> str:
    try:
        return (
            files.read_stream(sys.stdin.buffer, paste.MAX_BYTES)
            if name == "-"
            else files.read_text(Path(name), paste.MAX_BYTES)
        )
    except FleetviewError as error:
        raise FleetviewError(f"{'Standard input' if name == '-' else name}: {error}") from None
