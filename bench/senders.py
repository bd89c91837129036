"""A simulated fleet's requests, made beforehand so that making them takes no CPU from what is measured."""

import asyncio
import multiprocessing
import re
import resource
import time
from urllib.parse import urlsplit

from bench.fleet import DistinctFleet
from bench.payloads import Payloads
from fleetview_core.model import wire
from fleetview_core.model.facts import DEFAULT_INTERVAL
from fleetview_core.util.times import SECOND

CORES = 2
# A store whose answers come this late is still working off a queue.
BEHIND_SECONDS = 2
CATCH_UP_SECONDS = 90


def record(hosts, steps, start):
    """Each host's requests in order, and the points in one."""
    with multiprocessing.get_context("spawn").Pool(CORES) as pool:
        shares = pool.starmap(_record, [(hosts, steps, start, share) for share in range(CORES)])
    return [shares[number % CORES][0][number // CORES] for number in range(hosts)], shares[0][1]


def _record(hosts, steps, start, share):
    fleet = DistinctFleet(hosts)
    payloads = Payloads(fleet)

    def at(number, step):
        return start + step * DEFAULT_INTERVAL + number * DEFAULT_INTERVAL // hosts // 1000 * 1000

    made = [[payloads.metrics(n, step, at(n, step)) for step in range(steps)] for n in range(share, hosts, CORES)]
    return made, payloads.points


class Senders:
    """One connection a host. They share the store's cores, and a full HTTP client would take a quarter of those."""

    def __init__(self, url, token=None):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self._url, self._connections = urlsplit(url), {}
        self.waits, self.refusals, self.is_stopped = [], 0, False
        headers = {"Host": self._url.netloc, "Content-Type": wire.PROTOBUF, "Content-Encoding": "gzip"}
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        lines = [f"POST {self._url.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        self._head = "\r\n".join(lines).encode()

    def wait_until_caught_up(self, wait=time.sleep):
        """From another thread. A store that stays behind is measured as it is."""
        began = time.monotonic()
        while time.monotonic() - began < CATCH_UP_SECONDS:
            first = len(self.waits)
            wait(DEFAULT_INTERVAL / SECOND)
            if max(self.waits[first:], default=BEHIND_SECONDS) < BEHIND_SECONDS:
                break

    async def send(self, requests, steps, is_paced=True):
        """Until the steps end or `is_stopped` is set. A wait counts from when the request was due, not when it left."""
        start, interval = time.monotonic(), DEFAULT_INTERVAL / SECOND * is_paced

        async def host(number):
            for turn, step in enumerate(steps):
                due = start + (turn + number / len(requests)) * interval
                await asyncio.sleep(due - time.monotonic())
                if self.is_stopped:
                    return
                await self._post(number, requests[number][step])
                self.waits.append(time.monotonic() - due)

        await asyncio.gather(*map(host, range(len(requests))))

    async def _post(self, number, body):
        while True:
            if number not in self._connections or self._connections[number][0].at_eof():
                self._close(number)
                self._connections[number] = await asyncio.open_connection(self._url.hostname, self._url.port)
            reader, writer = self._connections[number]
            writer.write(b"%b\r\nContent-Length: %d\r\n\r\n%b" % (self._head, len(body), body))
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer, status = await reader.readexactly(_number(head, b"content-length")), int(head[9:12])
            if b"\r\nconnection: close" in head:
                self._close(number)
            if status < 300:
                return
            assert status in (429, 503), answer
            self.refusals += 1
            await asyncio.sleep(_number(head, b"retry-after") or 1)

    def _close(self, number):
        if connection := self._connections.pop(number, None):
            connection[1].close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        for number in list(self._connections):
            self._close(number)


def _number(head, name):
    found = re.search(rb"\r\n%b: *(\d+)" % name, head)
    return int(found[1]) if found else 0
