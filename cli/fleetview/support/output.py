"""Printing: colour and wrapping in a terminal, plain whole lines in a pipe."""

import json
import os
import sys

import click
from rich.console import Console, RenderableType

_PIPE_WIDTH = 80


def show(*parts: RenderableType, wrap: bool = True) -> None:
    """Without `wrap`, a pipe gets each row on one line, for grep."""
    piped = not sys.stdout.isatty()
    width = None if not piped or (wrap and "COLUMNS" in os.environ) else _PIPE_WIDTH if wrap else 100_000
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    click.echo(text.encode(console.encoding, "replace").decode(console.encoding), color=True)


def show_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2))
