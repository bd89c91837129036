"""Months of a fleet's life in a collector with no loops. Times are days from `START`."""

import asyncio
import threading

from fleetview_collector.model import batch
from fleetview_collector.store.expiry import Expiry
from fleetview_collector.store.samples import sealing
from fleetview_collector.store.state.audit_log import OperatorAction
from fleetview_core.config.settings import RetentionSettings, Settings
from fleetview_core.model.facts import Gpu, HostFacts, Reading, Snapshot, Topic
from fleetview_core.util.times import DAY, FOREVER, SECOND
from tests.rig.facts import START, pci
from tests.rig.fleets import H100, card
from tests.rig.stepped import Stepped

# A day, in the seconds that settings and `tests.rig.facts` take.
D = DAY // SECOND
KEPT = RetentionSettings(events=30 * D, incidents=30 * D, configuration=30 * D, hosts=30 * D)


class Aging(Stepped):
    def live(self, host, first, last, events=(), config=None, snapshots=(), generation=0):
        """A reading every 12 hours, from the card of that generation in the host's one slot."""
        gpu, moments = card(host, generation), range(START + first * DAY, START + last * DAY, DAY // 2)
        self.now = max([self.now + 1, *moments])
        facts = HostFacts(host, interval=DAY // 2, gpus=[Gpu(gpu, H100, pci(0), 0, at=moments[0])] if moments else [])
        facts.readings = [Reading(gpu, at, {"nvml_error": 0, "temperature": 50}) for at in moments]
        facts.snapshots = [Snapshot(Topic.CONFIG, "", START + day * DAY, body) for day, body in (config or {}).items()]
        facts.snapshots += snapshots
        facts.events = list(events)
        self.collector.writer.commit([batch.IngestBatch(facts, batch.take_rows(facts))])

    def analyse(self):
        self.now += 1
        asyncio.run(self.open_incidents())

    def forget(self, host):
        self.collector.store.record_actions([OperatorAction("forget", self.now + SECOND, "ann", "", [host])])
        self.now += 2 * SECOND
        self.analyse()

    def silence(self, host, until):
        self.collector.store.record_actions(
            [OperatorAction("silence", START, "ann", "", [host], until=START + until * DAY)]
        )

    def expire(self, kept, archived=FOREVER):
        self.database.write(sealing.freeze)
        with self.database.cursor() as cursor:
            sealing.seal(self.database, cursor, threading.Event())
            Expiry(self.collector.store, Settings(retention=kept), cursor, threading.Event()).run(self.now, archived)
