"""Prints the public names of the interpreter's fleetview. The arguments are the modules of `Settings` and `CAUSES`."""

import importlib
import inspect
import json
import sys

import click
import msgspec

import fleetview
from fleetview.main import main


def commands(command, name):
    spellings = {}
    for parameter in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
        spellings |= dict.fromkeys(parameter.opts + parameter.secondary_opts, "flag" if parameter.is_flag else "value")
        for choice in parameter.type.choices if isinstance(parameter.type, click.Choice) else ():
            spellings[f"{parameter.opts[0]} {choice}"] = "choice"
    yield name, spellings
    context = click.Context(command)
    for child in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, child), f"{name} {child}")


def settings(shape, prefix=""):
    for field in shape.fields:
        name, kind = prefix + field.encode_name, field.type
        if isinstance(kind, msgspec.inspect.DictType):
            name, kind = f"{name}.NAME", kind.value_type
        if isinstance(kind, msgspec.inspect.StructType):
            yield from settings(kind, f"{name}.")
        else:
            yield name


def functions():
    client = type(fleetview.connect("http://127.0.0.1:1", "token"))
    for name, function in [("connect", fleetview.connect), *inspect.getmembers(client, inspect.isfunction)]:
        if not name.startswith("_"):
            yield name, {one.name: one.kind.name for one in inspect.signature(function).parameters.values()}


module = importlib.import_module(sys.argv[1])
surface = {
    "commands": dict(commands(main, "fleetview")),
    "settings": dict.fromkeys(settings(msgspec.inspect.type_info(module.Settings))),
    "functions": dict(functions()),
    "causes": dict.fromkeys(importlib.import_module(sys.argv[2]).CAUSES),
}
print(json.dumps(surface))
