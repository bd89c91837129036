import click
from click.shell_completion import get_completion_class


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print a tab-completion script for your shell.

    The script completes commands, options, causes and host names.

    \b
    fleetview completion bash > ~/.local/share/bash-completion/completions/fleetview
    fleetview completion fish > ~/.config/fish/completions/fleetview.fish
    eval "$(fleetview completion zsh)"
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(context.find_root().command, {}, "fleetview", "_FLEETVIEW_COMPLETE").source())
