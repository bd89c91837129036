"""A collector whose loops do not run, so that a test can place each commit and each round exactly."""

from fleetview_collector.app.collector import Collector
from fleetview_collector.model import batch
from fleetview_collector.store.db.database import Database
from fleetview_core.config.settings import Settings
from fleetview_core.model.facts import HostFacts
from fleetview_core.util.times import SECOND
from tests.rig.facts import START, gpus, heartbeats, readings


class Stepped:
    """Its clock is at its newest reading. Times are seconds from `START`."""

    def __init__(self, folder):
        self.now, self._folder = START, folder
        self.open()

    def open(self, **settings):
        self.database = Database(self._folder)
        self.collector = Collector(self.database, Settings(**settings), lambda: self.now)

    def close(self):
        self.collector.close()
        self.database.close()

    def restart(self, **settings):
        self.close()
        self.open(**settings)

    def send(self, host, cards, first, last, events=(), every=10, pool=None, **values):
        self.now = max(self.now, START + (last - every) * SECOND)
        read = [
            one
            for at in range(first, last, every)
            for one in readings(cards, at, at + 1, **{"nvml_error": 0, **values}) + heartbeats(at, at + 1)
        ]
        facts = HostFacts(host, pool, gpus=[gpus(8)[one] for one in cards], readings=read, interval=every * SECOND)
        made = batch.from_import(facts, None, False, self.now)
        made.imported, made.facts.events = False, list(events)
        self.collector.writer.commit([made])

    @property
    def shown(self):
        """The open incidents, as they stand."""
        return {(one.host, one.cause) for one in self.collector.store.snapshot.live_incidents.values()}

    async def open_incidents(self):
        await self.collector.evaluation.catch_up()
        return self.shown

    def rows(self, sql):
        with self.database.cursor() as cursor:
            return cursor.execute(sql).fetchall()
