import numpy as np

from bench import payloads
from bench.fleet import Host


def test_the_patched_requests_are_what_the_agent_would_send():
    # Every model, two hosts that share a template, and a host that has lost a GPU.
    for host in map(Host, (0, 1, 2, 4, 40, 138)):
        requests, _ = payloads.metrics(host, [5000, 5001])
        values = host.values(np.array([5001]))[0]
        assert requests[1] == payloads.encoded(host, host.time_of(5001), values, payloads.boot_time_of(host))
