"""Two simulated sites whose hosts share names, with a little of everything over the turn of a month."""

import json
import random

import pytest
from click.testing import CliRunner

from fleetview.main import main
from fleetview_core.model.facts import Gpu, Reading
from fleetview_core.util.times import SECOND
from tests.rig.facts import START, pci
from tests.rig.fleets import H100, at, between, card, milestone, running, send_host, xid_at

# March 2026 has 44,640 minutes.
APRIL = 44_640
PERIOD = between(APRIL - 600, APRIL + 600)
FLAGS = ("--since", PERIOD["since"], "--until", PERIOD["until"])
SECONDS = ("available_seconds", "unavailable_seconds", "unknown_seconds", "maintenance_seconds", "failures")


def fill(served, site):
    first, last = APRIL - 600, APRIL + 600
    for number in range(1, 11 if site == "east" else 4):
        host, upgraded = f"gpu{number:03}", site == "east" and number <= 4
        drivers = [(first, "570.86")] + [(APRIL - 50, "580.95")] * upgraded
        events = [milestone(APRIL - 45), xid_at(APRIL - 30 + number, 0, 119), milestone(APRIL + 90)] * upgraded
        # One occurrence that runs on into April.
        events += [xid_at(APRIL + minute, 1, 31, "pid=7, name=python, Ch 8") for minute in (-4, -1, 2)] * (number == 2)
        cards = [Gpu(card(host, gpu), H100, pci(gpu), gpu, at=START) for gpu in range(2)]
        served.send(host, gpus=cards, snapshots=[running(first, host, 1, 7, "4242", "svc-train")], events=events)
        fails, silent = [(APRIL - 100, APRIL + 200)] * (number == 1), [(APRIL + 300, APRIL + 400)] * (number == 3)
        send_host(served, host, last, since=first, step=10, fails=fails, silent=silent, drivers=drivers, pool="train")
    cards = [Gpu(card(site, gpu), H100, pci(gpu), gpu, at=START) for gpu in range(4)]
    served.send("big", gpus=cards, readings=_slow_gpu(site), interval=20 * SECOND, pool="infer")


def _slow_gpu(site):
    """From ten minutes before midnight, so that finding it takes two days' files."""
    chance, slow = random.Random(site), len(site) % 3 + (site == "west")
    return [
        Reading(
            card(site, gpu),
            at(APRIL + second / 60),
            {"utilization": 99, "power": chance.randrange(680_000, 700_000), "temperature": 50 + gpu}
            | {"sm_clock": 1400 if gpu == slow and second >= -120 else chance.randrange(1850, 1950)},
        )
        for second in range(-1800, 1800, 20)
        for gpu in range(4)
    ]


def run(*arguments):
    """In this process, and told of no collector."""
    return CliRunner(env={"COLUMNS": "80"}).invoke(main, list(map(str, arguments)), catch_exceptions=False)


def ask(*arguments):
    done = run(*arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def without_site(rows, site):
    return [{key: value for key, value in row.items() if key != "site"} for row in rows if row["site"] == site]


def check_against_collectors(clients, *archive):
    """The archive's answers are the collectors' own, added up."""
    whole = ask("availability", "--by", "site", *FLAGS, *archive)
    own = {site: client.availability(by="site", **PERIOD) for site, client in clients.items()}
    assert {group["group"]: group for group in whole["groups"]} == {site: one["groups"][0] for site, one in own.items()}
    for key in SECONDS:
        assert whole[key] == pytest.approx(sum(one[key] for one in own.values()))
    assert min(whole[key] for key in SECONDS if key != "maintenance_seconds") > 0
    events, drift, anomalies = (ask(command, *archive) for command in ("events", "drift", "analyze"))
    rates = ask("events", "--group-by", "site", *FLAGS, *archive)
    assert drift
    for site, client in clients.items():
        assert without_site(events, site) == client.events() != []
        assert without_site(drift, site) == client.drift()
        assert without_site(anomalies["incidents"], site) == client.incidents(all=True, cause="straggler") != []
        counted = [
            (one["code"], one["occurrences"], one["lines"], one["per_1000_gpu_days"]) for one in client.xids(**PERIOD)
        ]
        assert counted == [
            (one["code"], one["occurrences"], one["lines"], one["per_1000_gpu_days"])
            for one in rates
            if one["group"] == site and one["occurrences"]
        ]
    readings = [client.query("SELECT count(*) AS n FROM samples")[0]["n"] for client in clients.values()]
    assert anomalies["readings"] == sum(readings)
