import sys
from pathlib import Path

import click

from fleetview.support import extras, options
from fleetview_core.util.text import counted, printable


@click.command("collector")
@options.collector
@options.setting(
    "archive.url", "--archive", metavar="URL", help="Also upload the history to this s3:// or file:// URL."
)
@options.setting("site", "--site", metavar="NAME", help="This site's name in the archive.")
@click.option(
    "--rebuild", is_flag=True, help="Repair a lost or damaged database from the other files in --data, and exit."
)
@options.config
def command(rebuild: bool) -> None:
    """Run the server that stores and analyses agents' data.

    It also sends alerts, and serves the API that the other commands use. On its first start it writes the agent, viewer
    and operator tokens to the folder `tokens` inside --data. It runs until it is stopped, and logs to standard error.

    \b
    fleetview collector --data /var/lib/fleetview --listen 0.0.0.0:4318
    fleetview collector --archive s3://gpus/fleetview --site east
    """
    settings = options.settings(site_as="archive.site")
    if settings.archive.url:
        extras.require_cluster()
    extras.require_server()
    if rebuild:
        _rebuild(Path(settings.collector.data))
        return
    from fleetview_collector.app import server

    options.log_to_stderr()
    server.run(settings)


def _rebuild(data: Path) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from fleetview_collector.store.rebuild import UNNAMED_HOST, rebuild

    with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
        task = progress.add_task("Reading the sealed files", total=None)
        done = rebuild(data, lambda number, total: progress.update(task, completed=number, total=total))
    readings = f"{counted(done.readings, 'reading')} in {counted(done.files, 'sealed file')}"
    lines = [f"Rebuilt {data}: {counted(done.hosts, 'host')}, and {readings}."]
    if done.lost_tables is None:
        lines.append(
            "No earlier database could be read, so driver events, configuration, operators' actions and the readings "
            "that were not yet sealed are gone. Incidents and availability are worked out again from the readings."
        )
    elif done.lost_log:
        lines.append(
            "The database's log could not be read. What arrived after its last checkpoint and was not sealed is gone."
        )
    lines += [f"These tables could not be read: {', '.join(done.lost_tables)}."] if done.lost_tables else []
    lines += [f"{counted(len(done.unreadable), 'sealed file')} could not be read."] if done.unreadable else []
    if done.unnamed_devices:
        lines.append(
            f"The names of {counted(done.unnamed_devices, 'device')} are lost; they are on the hosts {UNNAMED_HOST}-N."
        )
    lines += (
        [f"The replaced files are in {done.replaced}. Delete that folder once you have checked the result."]
        if done.replaced
        else []
    )
    click.echo("\n".join(map(printable, [*lines, "Start the collector as usual."])))
