import sys
from pathlib import Path

import click

from fleetview_agent.sources.containers.watcher import ContainerWatcher
from fleetview_agent.system.host import HostFiles
from fleetview_core.util.text import printable


# The installer of any later release may run this, so its name and exit codes must not change.
@click.command("reload-check")
@click.option("--host-root", type=click.Path(exists=True, file_okay=False, path_type=Path), default="/", hidden=True)
def command(host_root: Path) -> None:
    """Tell whether a systemd reload would cost containers GPUs.

    Run it as root on a GPU host before `systemctl daemon-reload`. It lists the containers that are at risk and exits
    with 1 if there are any. Unlike `fleetview check`, it works while the driver is broken.
    """
    at_risk = [one for one in ContainerWatcher(HostFiles(host_root), None).read({}).containers if one.at_risk]
    for container in at_risk:
        click.echo(printable(f"Container {container.name or container.id} would lose its GPUs."))
    if at_risk:
        sys.exit(1)
    click.echo("No container was found to be at risk.")
