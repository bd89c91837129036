import socket
from pathlib import Path

import click

from fleetview.commands import demo
from fleetview.support import background, dashboard, extras, options
from fleetview_agent.system.host import HostFiles
from fleetview_core.client.collector import Client
from fleetview_core.config.settings import DEFAULT_PORT, CollectorSettings, Settings


@click.command("up")
@options.collector
@options.config
@click.option("--or-demo", is_flag=True, help="Run the demo instead if this host has no NVIDIA GPU.")
@click.pass_context
def command(context: click.Context, or_demo: bool) -> None:
    """Watch this host: start a collector, agent and dashboard.

    Quitting the dashboard stops all three. The history is kept in the data folder for next time, with the collector's
    and the agent's logs.
    """
    settings = options.settings()
    extras.require_server()
    if or_demo and not HostFiles(Path(settings.agent.host_root)).has_nvidia_gpu():
        click.echo("This host has no NVIDIA GPU, so here is `fleetview demo`: a simulated fleet.")
        context.invoke(demo.command)
        return
    data, listen = Path(settings.collector.data), settings.collector.listen
    # Another OpenTelemetry collector may have the usual port.
    if listen == CollectorSettings().listen and _is_taken(DEFAULT_PORT):
        listen = "127.0.0.1:0"
    config = ["--config", options.flags()["config"]] if "config" in options.flags() else []
    files = {"--tls-cert": settings.collector.tls_cert, "--tls-key": settings.collector.tls_key}
    tls = [f"{flag}={path}" for flag, path in files.items() if path]
    background.exit_on_signals()
    with background.running(
        ["collector", "--data", str(data), "--listen", listen, *tls, *config], data / "collector.log"
    ) as collector:
        url = collector.url()
        agent_flags = ["--collector", url, "--token-file", str(data / "tokens/agent"), *config]
        with background.running(["agent", *agent_flags], data / "agent.log") as agent:
            agent.wait_for("Reporting ")
            client = Client(Settings(url=url, token_file=str(data / "tokens/operator")))
            dashboard.open_or_print(client, keep_running=True, theme=options.settings().theme)


def _is_taken(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return True
    return False
