"""A simulated fleet's agents. Their requests are made beforehand, so that this takes no CPU from what is measured."""

import asyncio
import functools
import gc
import gzip
import itertools
import math
import random
import re
import resource
import threading
import time
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np

from bench import cache, payloads
from bench.fleet import LargeFleet, step_at
from bench.site import PRESENT
from fleetview_agent.export.sender import BATCH_BYTES, BATCH_ENTRIES, FIRST_BACKOFF, LONGEST_BACKOFF
from fleetview_core.model import wire
from fleetview_core.model.facts import DEFAULT_INTERVAL
from fleetview_core.util.times import MINUTE, SECOND
from tests.rig.programs import eventually

INTERVAL, STEPS_A_MINUTE = DEFAULT_INTERVAL / SECOND, MINUTE // DEFAULT_INTERVAL
# A store whose answers come this late is still working off a queue.
BEHIND_SECONDS = 2
CATCH_UP_SECONDS = 90


class Recording(NamedTuple):
    """One host's compressed requests from the present on, a pair for each step: of readings, and of logs or None."""

    phase: float
    points: int
    steps: list[tuple[bytes, bytes | None]]


def record(gpus, minutes):
    """A recording for each host."""
    by_host = zip(*cache.results(_requests, [(gpus, minute) for minute in range(minutes)]), strict=True)
    return [own[0]._replace(steps=[step for minute in own for step in minute.steps]) for own in by_host]


def _requests(gpus, minute):
    first, made = step_at(PRESENT + minute * MINUTE), []
    steps = range(first, first + STEPS_A_MINUTE)
    for host in _fleet(gpus).hosts:
        metrics, points = payloads.metrics(host, steps)
        logs = [(news := host.news([step])) and payloads.packed(payloads.logs(news)) for step in steps]
        made.append(Recording(host.phase / SECOND, points, [*zip(map(payloads.packed, metrics), logs, strict=True)]))
    return made


_fleet = functools.cache(LargeFleet)


def next_batch(requests):
    """How many of these the agent's sender would join into its next request."""
    sizes = itertools.accumulate(map(len, requests[:BATCH_ENTRIES]), initial=0)
    return min(len(requests), BATCH_ENTRIES, sum(size < BATCH_BYTES for size in sizes))


@dataclass(eq=False, slots=True)
class _Request:
    path: str
    body: bytes
    points: int
    # Its wait counts from when it was due, or from the first try that found the store listening.
    since: float


class _RetryLater(Exception):
    pass


class Senders:
    """Agents in a thread of their own, while this is open, with one connection each and the real sender's policy.

    The newest request goes first and alone, and older ones follow in batches. A refusal or a failure is followed by the
    pause that the store asks for, or by a backoff. A full HTTP client would take a quarter of the store's cores.
    """

    def __init__(self, url, token, recordings, started=None, steps=None, backlogs=None):
        """The first step begins at the monotonic time `started`. Without a token, only readings are sent."""
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._url, self._token, self._recordings = urlsplit(url), token, recordings
        self._started, self._steps = started or time.monotonic(), steps or range(len(recordings[0].steps))
        # By host: requests as (path, body), of which the last is sent first.
        self._backlogs = backlogs or [[] for _ in recordings]
        self.backlog = sum(map(len, self._backlogs))
        # Of each acknowledged live request: when its wait began, and how long that was.
        self._waits, self._unanswered, self._connections = [], set(), {}
        self.points = self.refusals = 0
        self._is_stopping, self._failure = False, None
        headers = {"Host": self._url.netloc, "Content-Type": wire.PROTOBUF, "Content-Encoding": "gzip"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self._head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._thread = threading.Thread(target=self._run, daemon=True)

    def ack_ms(self, since, until):
        """Of the requests whose wait began in that period. One that is still unanswered counts with its wait so far."""
        waits = self._waits_in(since, until)
        return {f"p{n}": round(1000 * np.percentile(waits, n)) for n in (50, 99, 100)}

    def wait_until_caught_up(self, wait=time.sleep):
        """For one interval at least. A store that stays behind is measured as it is."""
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while (began := time.monotonic()) < deadline:
            wait(INTERVAL)
            if max(self._waits_in(began, began + INTERVAL), default=BEHIND_SECONDS) < BEHIND_SECONDS:
                break

    def finish(self):
        """Sends every step."""
        self._thread.start()
        self._thread.join()
        assert not self._failure, self._failure

    def __enter__(self):
        # The senders' own pauses would count as the store's.
        gc.disable()
        self._thread.start()
        return self

    def __exit__(self, failure, *_):
        """Waits until all that has become due is acknowledged."""
        ran_out = time.monotonic() > self._started + len(self._steps) * INTERVAL
        self._is_stopping = True
        gc.enable()
        if not failure:
            eventually(lambda: self._failure or not self._unanswered, timeout=600)
            assert not self._failure, self._failure
            assert not ran_out, "the store took so long that the senders ran out of requests"

    def _waits_in(self, since, until):
        now = time.monotonic()
        waits = [*self._waits, *((one.since, now - one.since) for one in self._unanswered.copy())]
        return [wait for began, wait in waits if since <= began < until]

    def _run(self):
        async def everyone():
            await asyncio.gather(*map(self._agent, range(len(self._recordings))))

        try:
            asyncio.run(everyone())
        except Exception as error:
            self._failure = error

    async def _agent(self, number):
        own, backlog = self._recordings[number], self._backlogs[number]
        steps, due = [own.steps[step] for step in reversed(self._steps)], self._started + own.phase
        spool, is_fresh, backoff, paused_until = [], False, 0, 0
        if backlog:
            # It has long been failing, and is somewhere in its longest backoff.
            await asyncio.sleep(random.uniform(0, LONGEST_BACKOFF))
        while spool or (not self._is_stopping and (steps or backlog)):
            now, next_step = time.monotonic(), due if steps and not self._is_stopping else math.inf
            next_send = now if is_fresh else paused_until if spool or backlog else math.inf
            if next_step <= now:
                metrics, logs = steps.pop()
                spool += [_Request(wire.LOGS_PATH, logs, 0, due)] if logs and self._token else []
                spool.append(_Request(self._url.path or wire.METRICS_PATH, metrics, own.points, due))
                self._unanswered.update(spool)
                due, is_fresh = due + INTERVAL, True
            elif next_send > now:
                await asyncio.sleep(min(next_step, next_send) - now)
            else:
                try:
                    await self._send_next(number, spool, is_fresh)
                    # A step's logs follow its readings at once.
                    backoff, is_fresh = 0, is_fresh and bool(spool) and spool[-1].path == wire.LOGS_PATH
                except (_RetryLater, OSError, EOFError) as failure:
                    backoff = min(2 * backoff, LONGEST_BACKOFF) or FIRST_BACKOFF
                    paused_until = time.monotonic() + self._pause_after(failure, number, spool, backoff)
                    # A refused backlog does not hold up new readings.
                    if is_fresh or not isinstance(failure, _RetryLater):
                        await asyncio.sleep(paused_until - time.monotonic())
        self._close(number)

    def _pause_after(self, failure, number, spool, backoff):
        pause = FIRST_BACKOFF / 2 + random.uniform(0, backoff)
        if isinstance(failure, _RetryLater):
            self.refusals += 1
            return failure.args[0] * random.uniform(1, 1.5) or pause
        self._close(number)
        for request in spool:
            request.since = time.monotonic() + pause
        return pause

    async def _send_next(self, number, spool, is_fresh):
        if not spool:
            await self._post(number, *self._backlogs[number][-1])
            self._backlogs[number].pop()
            self.backlog -= 1
            return
        batch = [one for one in reversed(spool) if one.path == spool[-1].path][: 1 if is_fresh else BATCH_ENTRIES]
        body = batch[0].body
        if len(batch) > 1:
            plain = [gzip.decompress(one.body) for one in batch]
            del batch[next_batch(plain) :]
            body = payloads.packed(b"".join(plain[: len(batch)]))
        await self._post(number, batch[0].path, body)
        for request in batch:
            self._waits.append((request.since, time.monotonic() - request.since))
            self.points += request.points
            spool.remove(request)
            self._unanswered.remove(request)

    async def _post(self, number, path, body):
        if number not in self._connections or self._connections[number][0].at_eof():
            self._close(number)
            self._connections[number] = await asyncio.open_connection(self._url.hostname, self._url.port)
        reader, writer = self._connections[number]
        writer.write(f"POST {path} HTTP/1.1\r\n{self._head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer, status = await reader.readexactly(_number(head, b"content-length")), int(head[9:12])
        if b"\r\nconnection: close" in head:
            self._close(number)
        if status >= 300:
            assert status in (429, 503), answer
            raise _RetryLater(_number(head, b"retry-after"))

    def _close(self, number):
        if connection := self._connections.pop(number, None):
            connection[1].close()


def _number(head, name):
    found = re.search(rb"\r\n%b: *(\d+)" % name, head)
    return int(found[1]) if found else 0
