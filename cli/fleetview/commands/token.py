from pathlib import Path

import click

from fleetview.support import options
from fleetview_core.config.token_files import Role, TokenFiles
from fleetview_core.util import hostlists
from fleetview_core.util.errors import FleetviewError

_role = click.argument("role", type=click.Choice([role.value for role in Role]))
_folder = options.combined(options.data, options.config)


@click.group("token")
def command() -> None:
    """Rotate tokens, and give hosts tokens of their own.

    Run it on the collector's machine. The collector needs no restart. Only the paths of tokens are printed.

    \b
    fleetview token rotate agent --data /var/lib/fleetview
    fleetview token host 'gpu[001-064]'
    """


@command.command()
@_role
@_folder
def rotate(role: str) -> None:
    """Make a new token. The old one works until it is retired."""
    path = _files().rotate(Role(role))
    click.echo(f"The new token is in {path}. Hand it out, then run `fleetview token retire {role}`.")


@command.command()
@_role
@_folder
def retire(role: str) -> None:
    """Stop accepting the token from before the last rotation."""
    _files().retire(Role(role))
    click.echo(f"The earlier {role} token is retired.")


@command.command()
@click.argument("hosts", nargs=-1, required=True)
@click.option("--revoke", is_flag=True, help="Stop accepting these hosts' tokens.")
@_folder
def host(hosts: tuple[str, ...], revoke: bool) -> None:
    """Make tokens that can each report only one host."""
    files, tokenless = _files(), []
    for name in dict.fromkeys(name for listed in hosts for name in hostlists.expand(listed)):
        if not revoke:
            click.echo(files.for_host(name))
            continue
        try:
            files.revoke_host(name)
        except FleetviewError:
            # The rest of the list must not keep their tokens for it.
            tokenless.append(name)
        else:
            click.echo(f"Revoked {name}.")
    if tokenless:
        raise FleetviewError(f"There was no token to revoke for {hostlists.abridged(tokenless, 200)}.")


def _files() -> TokenFiles:
    files = TokenFiles(Path(options.settings().collector.data))
    if not files.folder.is_dir():
        raise FleetviewError(f"There are no tokens in {files.folder}. Name the collector's folder with --data.")
    return files
