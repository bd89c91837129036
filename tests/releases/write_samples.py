"""Has the release write the samples and answer the questions: `python -m tests.releases.write_samples`.

The fleet is simulated. Run this once for each release, and never again to make a test pass.
"""

import json
import lzma
import random
import tarfile
import tempfile
from pathlib import Path

import duckdb

from fleetview_core.model.facts import Gpu, Reading
from fleetview_core.util.times import MINUTE, SECOND
from tests.releases import questions, release
from tests.releases.comparison import keys
from tests.releases.sites import SAMPLES, WRITTEN, SampleSite, extract
from tests.rig.facts import pci
from tests.rig.fleets import H100, at, card, milestone, running, send_host, xid_at
from tests.rig.programs import eventually

FOLDER = SAMPLES / release.COMMIT
# Minutes count from here. Readings are sealed at minute 55, the daily report is due at 60, and the sample ends at 90.
START = WRITTEN - 90 * MINUTE


def send_fleet(site, first, last):
    """gpu001 to gpu004 fail together after a driver upgrade and recover. gpu007 fails for good, and `big` is slow."""
    for number in range(1, 10):
        drivers = [(0, "570.86")] + [(19, "580.95")] * (number <= 4)
        fails = [(20, 30)] * (number <= 4) + [(80, 99)] * (number == 7)
        send_host(site, f"gpu00{number}", last, since=first, fails=fails, drivers=drivers, pool="train", start=START)
    chance = random.Random(first)
    readings = [
        Reading(
            card("big", gpu),
            START + second * SECOND,
            {"utilization": 99, "power": chance.randrange(680_000, 700_000), "temperature": 50 + gpu}
            | {"sm_clock": 1400 if gpu == 0 and second >= 30 * 60 else chance.randrange(1850, 1950)},
        )
        for second in range(first * 60, last * 60, 20)
        for gpu in range(4)
    ]
    cards = [Gpu(card("big", gpu), H100, pci(gpu), gpu, at=START) for gpu in range(4)]
    site.send("big", gpus=cards, readings=readings, interval=20 * SECOND, pool="infer")


def send_xid(site, host, minute, code, **more):
    site.send(host, events=[xid_at(minute, 0, code, start=START)], pool="train", interval=MINUTE, **more)


def causes(requests):
    return {incident["cause"] for *_, alert in list(requests) for incident in alert["incidents"]}


def write_first_hour(site, python):
    site.use(python, at(55, START)).start_collector()
    send_fleet(site, 0, 55)
    site.send("gpu001", events=[milestone(5 * 60 + 19)], pool="train", interval=MINUTE)
    send_xid(site, "gpu005", 40, 119)
    send_xid(site, "gpu008", 41, 95)
    send_xid(site, "gpu009", 42, 31, snapshots=[running(5 * 60, "gpu009", 0, 7, "4242", "ada")])
    questions.write_inputs(site)
    site.json("import", "recording.csv", "kernel.log", "--host", "recorded")
    eventually(lambda: len(causes(site.hook.requests)) == 4)
    site.client.ack("gpu005", comment="A technician is on the way", by="ada")
    site.client.resolve("gpu008", comment="Reset by hand", by="grace")
    site.client.silence("big", duration="1d", comment="Known to be slow", by="ada")
    site.client.silence("gpu009", duration="10m", maintenance=True, by="grace")
    eventually(lambda: any(one["status"] == "resolved" for one in site.hook.bodies()))
    site.client.seal()
    site.collector.stop()


def run_agent(site, python, seconds_before, code):
    """Starts the agent, and has it read an Xid."""
    machine = site.machine
    machine.log(machine.xid_line(0, code))
    return site.use(python, WRITTEN - seconds_before * SECOND, speed=1).start_agent(machine, interval=1)


def write_last_half_hour(site, python):
    """The alerts of this time wait, because their destination fails."""
    site.hook.status = 503
    site.use(python, WRITTEN).start_collector()
    send_fleet(site, 55, 90)
    send_xid(site, "gpu006", 85, 48)
    site.machine.install_torch("opt/env/lib/python3.11/site-packages", "2.5.1+cu124", "12.4", "sm_80 sm_90")
    site.machine.start_container("trainer", 4000, gpus=[0])
    site.machine.set(1, processes="4000 1048576")
    site.environment["FLEETVIEW_AGENT_ENVIRONMENTS"] = "/opt/env"
    agent = run_agent(site, python, 60, 43)
    eventually(lambda: site.count(f"samples WHERE host = '{site.machine.name}'") >= 12, timeout=60)
    site.wait_for_empty_spool()
    agent.stop()
    site.client.analyze()
    eventually(lambda: site.client.kept_reports() and site.hook.refused, 180)
    site.client.archive_sync()
    # These stay unsealed, and are not in the archive.
    site.send("gpu001", readings=[Reading(card("gpu001", 0), WRITTEN, {"cuda_available": 1, "temperature": 44})])
    site.client.analyze()
    site.run("backup", site.folder / "backup.tar")
    site.collector.stop()


def write_spool(site, python):
    agent = run_agent(site, python, 30, 31)
    eventually(lambda: len(list(site.machine.state.glob("spool/*.metrics.gz"))) >= 6, timeout=60)
    assert site.run("agent", "pause", "--for", "1h").returncode == 0
    agent.stop()


def pack(name, folder, *patterns):
    with tarfile.open(FOLDER / f"{name}.tar.xz", "x:xz") as packed:
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file()):
            packed.add(path, path.relative_to(folder))


def record(name, answers):
    """One line for each question."""
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in answers.items()]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    python = release.python()
    FOLDER.mkdir()
    with tempfile.TemporaryDirectory() as temporary:
        with SampleSite(Path(temporary, "written")) as site:
            for write in (write_first_hour, write_last_half_hour, write_spool):
                write(site, python)
            with duckdb.connect(site.data / "fleetview.duckdb", read_only=True) as database:
                (waiting,) = database.execute("SELECT count(*) FROM alert_outbox").fetchone()
            pack("data", site.data, "**/*")
            pack("archive", site.folder / "archive", "**/*")
            pack("agent", site.machine.folder, "state/**/*", "kmsg", "root/etc/machine-id", "root/proc/**/boot_id")
            (FOLDER / "backup.tar.xz").write_bytes(lzma.compress((site.folder / "backup.tar").read_bytes()))

        with SampleSite(Path(temporary, "read")) as site:
            site.use(python).open()
            eventually(lambda: not site.client.status()["collector_errors"])
            record("history", questions.history(site))
            record("alerts", questions.alerts(site, waiting))
            surface = site.run_script("describe_surface.py", "fleetview_core.settings", "fleetview_core.causes")
            surface |= {"views": questions.columns(site), "metrics": questions.metrics(site)}
            surface["requests"] = sorted(keys(questions.other_requests(site)))

        with SampleSite(Path(temporary, "commands")) as site:
            site.use(python).open().machine.lose(0)
            asked = questions.commands(site, questions.COMMANDS + questions.LOCAL_COMMANDS)
            record("surface", surface | {"json": {command: sorted(keys(answer)) for command, answer in asked.items()}})

        with SampleSite(Path(temporary, "spool")) as site:
            extract("archive", site.folder / "archive")
            record("archive", questions.archive(site.use(python)))
            record("agent", questions.spooled(site.open()))


if __name__ == "__main__":
    main()
