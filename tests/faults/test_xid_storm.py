"""A kernel log that floods."""

import pytest

from tests.rig.programs import eventually, peak_mib

LINES = 800_000


@pytest.mark.slow
def test_800_000_lines_are_counted_exactly_in_few_rows_and_hide_no_other_fault(site, machine):
    agent = site.start_collector().start_agent(machine, interval=5)
    eventually(lambda: site.client.status()["gpus"]["available"])
    before, half = (
        peak_mib(agent.process),
        [machine.xid_line(number % 2, 13, f"Ch {number:08x}") for number in range(LINES // 2)],
    )
    machine.log(*half)
    machine.lose(3)
    machine.log(*half)
    eventually(lambda: sum(one["count"] for one in site.client.events(code=13)) >= LINES, timeout=300, step=1)
    assert peak_mib(agent.process) - before < 30
    site.client.analyze()
    causes = {one["cause"] for one in site.client.incidents(all=True)}
    assert "gpu-lost" in causes and "host-silent" not in causes
    # It sends what it still holds, so a line that was counted twice would show.
    agent.stop()
    rows, lines = site.count("events WHERE code = 13", "[count(*), sum(count)]")
    assert (lines, rows < 500) == (LINES, True)
