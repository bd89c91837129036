"""What a new periodic source gets without writing it."""

import queue
import time

import pytest

from fleetview_agent.app import collect_once
from fleetview_agent.sources.base import PeriodicSource
from fleetview_agent.sources.context import Context
from fleetview_core.catalog.components import THE_HOST, Component
from fleetview_core.config.settings import AgentSettings
from fleetview_core.model.source_health import HEALTHY, SourceState
from tests.rig.programs import eventually

FAN = Component("fan", "fan0")


class FanSource(PeriodicSource):
    """Each read blocks until the test gives it a speed, or an error to raise."""

    name = "fans"
    first_answers = ()

    def __init__(self, context):
        super().__init__(context)
        self.answers, self.reads = queue.SimpleQueue(), 0
        for answer in self.first_answers:
            self.answers.put(answer)

    def read(self):
        self.reads += 1
        if isinstance(answer := self.answers.get(), Exception):
            raise answer
        return answer

    def report(self, found):
        self.facts.add_reading(FAN, {"speed": found})


@pytest.fixture
def settings(tmp_path):
    return AgentSettings(host_root=str(tmp_path), state=str(tmp_path))


def read_when_due(source, answer):
    source.answers.put(answer)
    now = source.next_poll()
    source.poll(now, False)
    eventually(lambda: not source.is_busy())
    source.poll(now, False)
    return source.health()["fans"]


def test_an_error_marks_the_source_as_failed_until_a_read_succeeds(settings):
    source = FanSource(Context(settings))
    assert read_when_due(source, OSError("no such fan")) == (SourceState.FAILED, "OSError: no such fan")
    assert read_when_due(source, 900) == HEALTHY
    assert source.next_poll() == pytest.approx(source.context.started + 2 * settings.interval)


def test_a_blocked_read_fails_at_its_deadline_and_no_other_starts(settings):
    source = FanSource(Context(settings))
    source.timeout = 0.01
    source.poll(time.monotonic(), False)
    eventually(lambda: source.reads and source.health()["fans"].state == SourceState.FAILED)
    source.read_soon()
    source.poll(time.monotonic() + 3600, False)
    source.answers.put(900)
    eventually(lambda: not source.is_busy())
    assert (source.reads, source.health()) == (1, {"fans": HEALTHY})


def test_its_readings_are_sent_with_the_next_heartbeat(settings):
    source = FanSource(Context(settings))
    read_when_due(source, 900)
    assert source.facts.take().component_readings == []
    source.facts.add_reading(THE_HOST, {"driver_state": 0})
    assert [(one.component, one.values) for one in source.facts.take().component_readings] == [(FAN, {"speed": 900})]


@pytest.mark.parametrize(
    ("answers", "speeds", "not_checked"),
    [
        ([900], [900], []),
        ([OSError("no such fan")], [], ["Fans: OSError: no such fan"]),
        ([], [], ["Fans: the read did not finish in time"]),
    ],
)
def test_check_reads_it_once_and_says_if_it_could_not(settings, monkeypatch, answers, speeds, not_checked):
    monkeypatch.setattr(collect_once, "SOURCES", [type("Scripted", (FanSource,), {"first_answers": answers})])
    result, _ = collect_once.collect_once(settings, 30 if answers else 0.1, 0, False)
    assert ([one.values["speed"] for one in result.facts.component_readings], result.not_checked) == (
        speeds,
        not_checked,
    )
