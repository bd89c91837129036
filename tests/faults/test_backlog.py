"""A whole fleet comes back at once, each host with a backlog."""

import asyncio
import gzip
import resource
from collections import Counter

import aiohttp
import pytest

from fleetview.demo.hosts import H100, SimulatedHost
from fleetview_agent.export.sender import BATCH_ENTRIES
from fleetview_agent.export.telemetry import Encoder
from fleetview_core.model import wire
from fleetview_core.model.facts import DEFAULT_INTERVAL, HostFacts, Reading
from fleetview_core.util import times
from tests.rig.programs import peak_mib

HOSTS = 2048
MARK = "abcdef01"


def requests(now, steps_ago):
    """For each host, those readings in one request, as its agent would send them."""
    model, encoder, body = SimulatedHost("model", H100, 1), Encoder(HostFacts(f"gpu{MARK}"), 1), b""
    for step in steps_ago:
        found = model.read(now - step * DEFAULT_INTERVAL)
        body += encoder.metrics([Reading(one.gpu and f"GPU-{MARK}{one.gpu[12:]}", one.at, one.values) for one in found])
    return [gzip.compress(body.replace(MARK.encode(), b"%08d" % host), 1) for host in range(HOSTS)]


@pytest.mark.slow
async def test_backlogs_are_told_to_wait_while_the_present_is_taken(site):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    now, backlog_answers = times.now(), Counter()
    # An agent has one request under way at a time, so a longer backlog asks no more at any one moment.
    backlogs = requests(now, range(2, 2 + BATCH_ENTRIES))
    present = list(zip(requests(now, [1]), requests(now, [0]), strict=True))
    site.start_collector()
    headers = {"Authorization": f"Bearer {site.token('agent')}", "Content-Type": wire.PROTOBUF}
    connector, patience = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(site.url, connector=connector, headers=headers, timeout=patience) as session:

        async def post(body):
            async with session.post(wire.METRICS_PATH, data=body, headers={"Content-Encoding": "gzip"}) as response:
                await response.read()
                return response.status, response.headers.get("Retry-After")

        async def agent(host):
            assert await post(present[host][0]) == (200, None)
            while (answer := await post(backlogs[host])) != (200, None):
                backlog_answers[answer] += 1
                assert await post(present[host][1]) == (200, None)
                await asyncio.sleep(int(answer[1]) * (1 + host / HOSTS / 2))
            assert await post(present[host][1]) == (200, None)

        async with asyncio.timeout(900):
            await asyncio.gather(*map(agent, range(HOSTS)))
    assert backlog_answers.keys() == {(429, "5")}
    assert peak_mib(site.collector.process) < 1536
    assert site.count("samples", "[count(*), count(DISTINCT (gpu, ts))]") == [HOSTS * 8 * (2 + BATCH_ENTRIES)] * 2
