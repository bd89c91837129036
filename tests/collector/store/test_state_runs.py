"""The state runs that SQL keeps up to date must equal those made from all the readings at once."""

import dataclasses
import itertools
import random
import threading

import pytest
from msgspec.structs import replace

from fleetview_analysis.model.history import Origin, state_runs_of
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.model import batch
from fleetview_collector.store.db import schema
from fleetview_collector.store.db.database import Database
from fleetview_collector.store.samples import sealing, state_runs
from fleetview_core.catalog.components import KINDS, ComponentKind
from fleetview_core.catalog.metrics import BY_KEY
from fleetview_core.model.facts import DEFAULT_INTERVAL, ComponentReading, HostFacts, Reading
from fleetview_core.util.times import SECOND, now
from tests.rig.facts import START

CHOICES = {"remap_pending": [0, 1], "clock_reasons": [0, 4, 8], "pcie_width": [8, 16], "performance_state": [0, 8]}


def random_readings(chance, gpu):
    at, energy, values = START, 0, {}
    for _ in range(30):
        at += chance.choice([10, 10, 10, 10, 30, 35, 36, 300]) * SECOND
        energy = 0 if chance.random() < 0.1 else energy + 5
        if chance.random() < 0.25:
            values = {key: chance.choice(options) for key, options in CHOICES.items() if chance.random() < 0.8}
        yield Reading(gpu, at, {**values, "energy": energy, "temperature": 50})


def order(run):
    return run.component, run.first


@pytest.fixture
def card(monkeypatch):
    """Another kind of component, with some of a GPU's metrics."""
    kind = ComponentKind("card", "card", tuple(BY_KEY[key] for key in (*CHOICES, "energy", "temperature")), "cards")
    monkeypatch.setitem(KINDS, kind.name, kind)
    for table, columns in schema.tables_of(kind).items():
        monkeypatch.setitem(schema.TABLES, table, columns)
    return kind


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_runs_do_not_depend_on_the_order_of_arrival(tmp_path, card, seed):
    chance, database = random.Random(seed), Database(tmp_path)
    writer, cursor = Writer(database), database.cursor()
    whole = [reading for gpu in range(40) for reading in random_readings(chance, f"g{gpu:02}")]
    # Each reading comes in two parts; some GPUs' in order, some newest first, the rest anyhow.
    rounds = [[] for _ in range(8)]
    for (number, reading), half in itertools.product(enumerate(whole), (0, 1)):
        part = replace(reading, values=dict(list(reading.values.items())[half::2]))
        in_order = number % 30 * 8 // 30
        rounds[(in_order, 7 - in_order, chance.randrange(8))[number // 30 % 3]].append(part)
    # And some whole, one at a time, as a live host's come.
    steady = [list(random_readings(chance, f"s{gpu:02}")) for gpu in range(20)]
    whole += itertools.chain(*steady)
    for first, end in itertools.pairwise([0, 1, 2, 4, 5, 8, 9, 11, 12, 13, 16, 30]):
        rounds.append([reading for own in steady for reading in own[first:end]])

    def of_cards(readings):
        return [ComponentReading(card(one.gpu), one.at, one.values, (one.gpu,)) for one in readings]

    for part in rounds:
        facts = HostFacts("h", readings=part, component_readings=of_cards(part))
        writer.commit([batch.from_import(facts, None, False, now())])
        state_runs.update(database, cursor, writer.store.snapshot.position)
    names = {key: ("h", device.gpu.id) for key, device in writer.registry.devices.items()}
    recorded = ("h", Origin.RECORDING)
    stored = state_runs.by_host(cursor, dict.fromkeys(names, 0), names)[recorded]
    stored += state_runs.others_by_host(cursor, {"h": 0})[recorded]
    stored = [dataclasses.replace(run, best_before=None) for run in stored]
    database.close()
    expected = state_runs_of([*whole, *of_cards(whole)], DEFAULT_INTERVAL)
    assert sorted(stored, key=order) == sorted(expected, key=order)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_open_ended_runs_are_right_after_every_update(tmp_path, seed):
    """Readings come mostly in order, while updates lag, ends are stored, hours are sealed and the writer restarts."""
    chance, database = random.Random(seed), Database(tmp_path)
    writer, cursor = Writer(database), database.cursor()
    rounds = [[] for _ in range(12)]
    for gpu in range(60):
        for number, reading in enumerate(random_readings(chance, f"g{gpu:02}")):
            items = list(reading.values.items())
            for part in [items] if chance.random() < 0.9 else [items[::2], items[1::2]]:
                delay = chance.choice([1, 1, 2, 5]) if chance.random() < 0.1 else 0
                rounds[min(11, number // 3 + delay)].append(replace(reading, values=dict(part)))
    values = {}
    for part in rounds:
        before = writer.store.snapshot.position
        writer.commit([batch.from_import(HostFacts("h", readings=list(part)), None, False, now())])
        for one in part:
            values.setdefault((one.gpu, one.at), {}).update(one.values)
        if part is not rounds[-1] and chance.random() < 0.4:
            state_runs.update(database, cursor, before)
            state_runs.store_ends(database, cursor)
            continue
        state_runs.update(database, cursor, writer.store.snapshot.position)
        if chance.random() < 0.2:
            database.write(sealing.freeze)
            sealing.seal(database, cursor, threading.Event())
        if chance.random() < 0.2:
            writer = Writer(database)
        names = {key: ("h", device.gpu.id) for key, device in writer.registry.devices.items()}
        stored = state_runs.by_host(cursor, dict.fromkeys(names, 0), names)["h", Origin.RECORDING]
        expected = state_runs_of([Reading(*key, own) for key, own in values.items()], DEFAULT_INTERVAL)
        assert sorted((dataclasses.replace(run, best_before=None) for run in stored), key=order) == sorted(
            expected, key=order
        )
    database.close()
