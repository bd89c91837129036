"""What holds for every command: help, errors and outside text."""

import json
import socket

import click
import pytest
from click.testing import CliRunner

from fleetview.main import main
from fleetview_core.model.facts import Snapshot, Topic
from fleetview_core.util.times import now
from tests.rig.facts import gpus, readings, uuid, xid


def test_outside_text_stays_text_and_fits_the_terminal(served):
    at = now()
    process = Snapshot(
        Topic.PROCESSES, uuid(0), at, {"list": [{"pid": 7, "name": "x[/y]\x1b[2J", "slurm_job": "4711"}]}
    )
    events = [xid(0, 0, 13, "pid=7, name=x[/y]\x1b[2J, Ch 1", start=at)]
    served.send(gpus=gpus(2), readings=readings([0, 1], 0, 10, start=at), snapshots=[process], events=events)
    served.client.analyze()
    for command in (["status"], ["host", "gpu001"], ["incidents"], ["events"], ["query", "SELECT message FROM events"]):
        shown = served.command(*command).stdout
        assert r"x[/y]\x1b[2J" in shown and "\x1b" not in shown
        assert command == ["events"] or max(map(len, shown.splitlines())) <= 80
        assert json.loads(served.command(*command, "--json").stdout)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["host", "gpu1"], "No host is named 'gpu1'. Did you mean gpu001?"),
        (["events", "--since", "lately"], "'lately' is not a time"),
        (["events", "--since", "1h", "--until", "2h"], "is after until"),
        (["status", "--hosts", "gpu[1-"], "not a host list"),
        (["status", "--token-file", "/no/such"], "Token file /no/such"),
        (["--url", "ftp://x", "status"], "not a collector's URL"),
        (["incidents", "--hosts", "typo"], "No known host"),
        (["report", "-o", "/no/such/week.pdf"], "Print the .html one"),
        (["incidents", "0123abcd"], "There is no incident"),
        (["incidents", "gpu001"], "--hosts"),
        (["stats"], "Did you mean status?"),
    ],
)
def test_mistakes_are_explained(served, arguments, complaint):
    served.send(gpus=gpus(1))
    served.send("gpu021", gpus=gpus(1))
    result = served.command(*arguments)
    assert result.exit_code != 0 and complaint in result.stderr


def test_no_collector_and_a_taken_port_are_explained(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "Address already in use" in site.run("collector", "--data", site.data, "--listen", address).stderr
    result = site.run("status", "--url", address)
    assert (result.returncode, "No collector answers" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "arguments",
    [["events", "--since", "lately"], ["incidents", "--until", "5"], ["diff", "a", "--since", "x"], ["--at", "x"]],
)
def test_a_malformed_time_is_a_wrong_command_line(arguments):
    done = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert (done.exit_code, "is not a time" in done.stderr) == (2, True)


def test_the_help_lists_every_command_and_explains_every_option():
    context, listing = click.Context(main), CliRunner().invoke(main, ["--help"]).output
    commands = [main.get_command(context, name) for name in main.list_commands(context)]
    assert [one.name for one in commands if f"\n  {one.name} " not in listing] == []
    commands += [inner for one in commands for inner in getattr(one, "commands", {}).values()]
    options = [(one, param) for one in commands for param in one.params if isinstance(param, click.Option)]
    assert [(one.name, param.name) for one, param in options if not (param.help or param.hidden)] == []
