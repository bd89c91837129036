import click

from fleetview.support import options, output
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.text import counted, printable


@click.group("notify")
def command() -> None:
    """Test the destinations that the collector sends alerts to."""


@command.command("test")
@click.argument("name", required=False)
@options.as_json
@options.connection
def test(name: str | None, as_json: bool) -> None:
    """Send a test alert to every destination, or only to NAME.

    A paging service gets a real page, which is resolved at once. The exit code is 1 if a destination does not accept
    the test. This needs the operator token.
    """
    results = options.client().test_notifications(name)
    if as_json:
        output.show_json(results)
    else:
        for one in results:
            outcome = "sent" if one["ok"] else f"FAILED: {one['error']}"
            warning = f". {one['warning']}" if one.get("warning") else ""
            click.echo(printable(f"{one['name']} ({one['kind']}): {outcome}{warning}"))
    if failed := sum(not one["ok"] for one in results):
        raise FleetviewError(f"{failed} of {counted(len(results), 'destination')} did not accept the test.")
