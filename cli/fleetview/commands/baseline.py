from collections import defaultdict

import click

from fleetview.support import options, output
from fleetview_analysis.drift import keys
from fleetview_analysis.drift.members import UNKNOWN
from fleetview_core.config import baseline as baselines
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import printable


@click.command("baseline")
@click.argument("host")
@options.as_json
@options.connection
def command(host: str, as_json: bool) -> None:
    """Print a good host's configuration as a baseline.

    A baseline is a TOML file that says how hosts should be configured. This one applies to the hosts that have the same
    pool and GPU model as HOST, so you can append one for each kind of host to the same file. Use it with `fleetview
    drift --baseline`, or name it in the setting collector.baseline.

    \b
    fleetview baseline gpu001 > baseline.toml
    fleetview baseline a100-01 >> baseline.toml
    """
    client = options.client()
    detail, found = client.host(host), defaultdict(set)
    for config in (detail["config"], *(gpu["config"] for gpu in detail["gpus"])):
        for key, value in config.items():
            if value != UNKNOWN and not keys.about(key).upcoming:
                found[key].add(value)
    if not found:
        raise FleetviewError(f"{host} has reported no configuration to write a baseline from.")
    if "none" in found.get(keys.DRIVER, ()):
        raise FleetviewError(f"{host} has no driver loaded. Choose a good host.")
    warnings = [row for row in client.drift(hosts=host, baseline="") if row["kind"] == "pending"]
    for row in warnings:
        click.echo(printable(f"Warning: {host} may not be a good host. {row['summary']}."), err=True)
    values = {key: sorted(found[key]) for key in sorted(found)}
    model = " + ".join(sorted({gpu["model"] for gpu in detail["gpus"] if gpu["model"]})) or None
    text = baselines.write(host, detail["pool"], model, values, [row["key"] for row in warnings])
    if as_json:
        output.show_json({"host": host, "pool": detail["pool"], "model": model, "values": values, "toml": text})
    else:
        click.echo(text, nl=False)
