import contextlib
import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fleetview_collector.evaluation import workers as module
from fleetview_collector.evaluation.workers import WorkerError, Workers
from fleetview_collector.model.health import Health, Stopping
from tests.rig import worker_calls
from tests.rig.programs import eventually


@pytest.fixture
def health():
    return Health()


@pytest.fixture
def workers(health):
    with contextlib.closing(Workers(health)) as made:
        yield made


def test_a_worker_is_a_process_apart_that_yields_to_the_collector_and_ends_when_idle(workers, health):
    workers.tend(time.monotonic() + module.IDLE_FOR + 1)
    with socket.socket():
        pid = workers.run(os.getpid)
    assert not [path for path in Path(f"/proc/{pid}/fd").iterdir() if int(path.name) > 2 and path.is_socket()]
    assert os.getpriority(os.PRIO_PROCESS, pid) > os.getpriority(os.PRIO_PROCESS, 0)
    for number in (signal.SIGINT, signal.SIGTERM):
        os.kill(pid, number)
    with pytest.raises(ValueError, match="invalid literal"):
        workers.run(int, "x")
    workers.tend(time.monotonic())
    assert workers.run(os.getpid) == pid
    workers.tend(time.monotonic() + module.IDLE_FOR + 1)
    assert not Path(f"/proc/{pid}").exists()
    assert (workers.deaths, health.messages()) == (0, [])


@pytest.mark.parametrize(
    ("how", "deadline", "told"),
    [
        (worker_calls.die, 60, "was killed"),
        (worker_calls.die_while_answering, 60, "was killed"),
        pytest.param(worker_calls.hang, 5, "did not answer in 5 s", marks=pytest.mark.slow),
    ],
)
def test_a_call_outlives_its_worker_and_the_death_is_reported_for_a_while(
    workers, health, tmp_path, caplog, how, deadline, told
):
    first = workers.run(os.getpid)
    second = workers.run(worker_calls.fail_at_first, tmp_path / "marker", how, deadline=deadline)
    assert second not in (first, os.getpid()) and not Path(f"/proc/{first}").exists()
    workers.tend(time.monotonic())
    (message,) = health.messages()
    assert told in message and message in caplog.text and workers.deaths == 1
    workers.tend(time.monotonic() + module.REPORTED_FOR + 1)
    assert not health.messages()


def test_a_call_that_kills_every_worker_fails(workers):
    with pytest.raises(WorkerError, match="Two worker processes in a row"):
        workers.run(worker_calls.die)
    assert workers.deaths == 2


def test_a_long_call_holds_up_neither_a_quick_one_nor_the_collectors_stop(workers, tmp_path):
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(workers.run, worker_calls.wait_for, tmp_path / "started", tmp_path / "never", long=True)
        eventually((tmp_path / "started").exists)
        assert workers.run(abs, -1) == 1
        workers.close()
        with pytest.raises(Stopping):
            call.result()
    assert workers.deaths == 0


def test_an_idle_workers_death_shows_in_status_and_metrics(served):
    os.kill(Workers(Health()).run(os.getpid), signal.SIGKILL)
    eventually(lambda: "A worker process was killed" in served.command("status").output)
    assert served.command("analyze").exit_code == 0
    assert b"\nfleetview_worker_deaths_total 1\n" in served.request("GET", "/metrics", role="viewer").body
