"""What is asked of both versions. The release's answers are in samples/, and `write_samples` recorded them."""

import json
import shlex

from prometheus_client.parser import text_string_to_metric_families

from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.model.facts import Reading
from fleetview_core.util.times import to_iso
from tests.releases.comparison import assert_same, keys
from tests.releases.sites import AGENT_HOST, OPENED, extract, recorded
from tests.rig.facts import gpus, uuid
from tests.rig.fleets import card
from tests.rig.programs import eventually

VIEWS = ["samples", "gpus", "hosts", "events", "restarts", "availability", "config", "actions", "incidents"]
SINCE, UNTIL = "2026-03-01T05:00:00Z", "2026-03-01T06:30:00Z"
PERIOD, PERIOD_FLAGS = f"since={SINCE}&until={UNTIL}", f"--since {SINCE} --until {UNTIL}"

READS = [
    "GET status",
    "GET status?at=2026-03-01T05:25:00Z",
    "GET map?cells=16",
    f"GET series?host=big&gpu={card('big', 0)}&points=6&{PERIOD}",
    "GET hosts",
    "GET hosts/gpu001",
    f"GET hosts/{AGENT_HOST}",
    "GET gpus/gpu005:0",
    "GET incidents",
    "GET incidents?all=true",
    "GET incidents/{incident}",
    "GET silences?all=true",
    "GET events?hosts=gpu[001-100],recorded",
    f"GET xids?{PERIOD}",
    f"GET availability?points=3&{PERIOD}",
    "POST drift",
    "GET drift/coverage?hosts=gpu[001-100],big",
    "GET diff?host=gpu001&other=gpu008",
    "GET reports",
]
# Their answers depend on the run, or they change the store.
OTHER_REQUESTS = {
    "GET archive": None,
    f"POST report?kind=all&format=json&{PERIOD}": None,
    "POST query": {"sql": "SELECT 1 AS one"},
    "POST analyze": None,
    "POST notify/test": None,
    "POST actions/ack": {"targets": ["gpu006"], "by": "ada"},
    "POST actions/resolve": {"targets": ["gpu006"], "by": "ada"},
    "POST actions/silence": {"targets": ["gpu008"], "by": "ada", "duration": "1h"},
    "POST actions/expire": {"targets": ["gpu008"], "by": "ada"},
    "POST actions/forget": {"targets": ["recorded"], "by": "ada"},
    "POST seal": None,
    "POST archive/sync": None,
}

# Each needs a collector, and prints text or, with --json, JSON.
COMMANDS = [
    "status",
    "hosts",
    f"host {AGENT_HOST}",
    "gpu gpu005:0",
    "incidents --all",
    "incidents {incident}",
    "events",
    f"events --group-by code {PERIOD_FLAGS}",
    f"availability {PERIOD_FLAGS}",
    "drift",
    "diff gpu001 gpu008",
    f"report {PERIOD_FLAGS}",
    "report --list",
    "compat --torch 2.5.1",
    "query 'SELECT count(*) AS n FROM samples'",
    "import recording.csv --host again",
    "analyze",
    "notify test",
    "ack gpu006",
    "silence gpu008 --for 1h",
    "silence --list",
    "resolve gpu006",
    "forget recorded",
    "archive sync",
    "archive status",
]
LOCAL_COMMANDS = ["check", "doctor kernel.log"]
ARCHIVE_COMMANDS = ["availability", "events", "analyze", "report"]

RECORDING = "timestamp, uuid, name, temperature.gpu, power.draw [W]\n" + "".join(
    f"2026/02/27 10:00:{second:02}.000, GPU-0000aaaa-1111-2222-3333-444444444444, NVIDIA A10, {40 + second}, 90.50 W\n"
    for second in range(0, 60, 10)
)
KERNEL_LOG = "2026-02-27T10:00:30+00:00 recorded kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"


def write_inputs(site):
    (site.folder / "recording.csv").write_text(RECORDING)
    (site.folder / "kernel.log").write_text(KERNEL_LOG)


def _filled(site, question):
    if "{incident}" not in question:
        return question
    (acknowledged,) = site.client.incidents(hosts="gpu005", cause="gsp-timeout")
    return question.format(incident=acknowledged["id"])


def _request(site, question, body=None):
    method, path = _filled(site, question).split()
    response = site.request(
        method, f"/api/v1/{path}", body and json.dumps(body), "operator", Content_Type="application/json"
    )
    assert response.status == 200, (question, response.body)
    return json.loads(response.body)


def _readings(site, condition="true"):
    """The count and the sum of every column of `samples`, by host."""
    return site.client.query(
        f"""SELECT host, metric, count(*) AS n, round(sum(value), 3) AS total FROM (
            UNPIVOT (
                SELECT host, epoch(ts) % 86400 AS second, COLUMNS(* EXCLUDE (ts, host, gpu))::DOUBLE
                FROM samples WHERE {condition}
            ) ON COLUMNS(* EXCLUDE (host)) INTO NAME metric VALUE value
        ) GROUP BY ALL ORDER BY ALL"""
    )


def history(site):
    """All that the store holds. Asking changes nothing."""
    answers = {question: _request(site, question) for question in READS}
    answers |= {view: site.client.query(f"FROM {view} ORDER BY ALL") for view in VIEWS if view != "samples"}
    reports = [site.client.kept_report(report["id"]) for report in site.client.kept_reports()]
    return answers | {"samples": _readings(site), "kept report sizes": list(map(len, reports))}


def other_requests(site):
    return {question: _request(site, question, body) for question, body in OTHER_REQUESTS.items()}


def run_command(site, command, *flags):
    write_inputs(site)
    done = site.run(*shlex.split(_filled(site, command)), *flags)
    assert done.stdout and "Error" not in done.stderr, (command, done.stderr)
    return done.stdout


def commands(site, which):
    return {command: json.loads(run_command(site, command, "--json")) for command in which}


def archive(site):
    flags = ["--archive", site.folder / "archive", "--since", SINCE, "--until", UNTIL]
    return {command: site.json(command, *flags) for command in ARCHIVE_COMMANDS}


def columns(site):
    described = {view: site.client.query(f"DESCRIBE {view}") for view in VIEWS}
    return {view: {row["column_name"]: row["column_type"] for row in rows} for view, rows in described.items()}


def metrics(site):
    """Each Prometheus series' type and label names. A GPU's series need a fresh value, so one host sends them all."""
    known = columns(site)["samples"]
    values = {metric.key: 1 for metric in GPU_METRICS if metric.column in known}
    site.send("every-metric", gpus=gpus(1), readings=[Reading(uuid(0), OPENED, values)])
    site.client.analyze()
    text = site.request("GET", "/metrics", role="viewer").body.decode()
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found.setdefault(sample.name, {}).update(dict.fromkeys(sample.labels, "label"), type=family.type)
    return found


def alerts(site, count):
    return {alert["id"]: alert for alert in site.hook.wait(count)}


def spooled(site):
    """What the collector has of the agent's host, once an agent has sent the sample's spool."""
    extract("agent", site.machine.folder)
    site.use(site.python, speed=1).start_agent(site.machine).wait_for("Reporting")
    spool = list(site.machine.state.glob("spool/*.gz"))
    eventually(lambda: not any(path.exists() for path in spool), timeout=120)
    return {
        "samples": _readings(site, f"host = '{AGENT_HOST}' AND ts < '{to_iso(OPENED)}'"),
        "events": [[event["code"], event["count"]] for event in site.client.events(hosts=AGENT_HOST)],
        "agent status": site.json("agent", "status"),
    }


def assert_as_released(site):
    # Until the waiting alerts have gone, `status` names their destination.
    eventually(lambda: not site.client.status()["collector_errors"])
    assert_same(recorded("history"), history(site))


def missing_keys(site, which):
    """By command: what the release printed with --json, and is not printed now."""
    released = recorded("surface")["json"]
    missing = {command: set(released[command]) - keys(answer) for command, answer in commands(site, which).items()}
    return {command: paths for command, paths in missing.items() if paths}
