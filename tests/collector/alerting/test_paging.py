"""Pages that must not be lost: an outage that spreads, a large one, and the collector's own faults."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest
from yarl import URL

from fleetview_analysis.diagnosis import diagnose
from fleetview_collector.alerting import destinations, sizes
from fleetview_collector.alerting.endpoints import Endpoint
from fleetview_collector.alerting.senders import webhook
from fleetview_collector.alerting.senders.webhook import WebhookSender
from fleetview_collector.app import server
from fleetview_collector.app.housekeeping import Housekeeper
from fleetview_collector.ingest import queue
from fleetview_collector.ingest.writer import Writer
from fleetview_collector.model.messages import Message, NotSent
from fleetview_collector.store.state import outbox
from fleetview_core.config.alert_settings import NotifySettings
from fleetview_core.config.settings import Settings
from fleetview_core.util.times import MINUTE, now
from tests.collector.alerting.test_alerts import collector
from tests.collector.api.test_prometheus import scrape
from tests.rig.fleets import send_host, xid_at
from tests.rig.programs import eventually
from tests.rig.receivers import Hook, Outage


@pytest.fixture
def hook():
    with Hook() as made:
        yield made


@pytest.mark.slow
def test_an_acknowledged_drop_pages_again_when_it_spreads(tmp_path, hook):
    alertmanager = {"url": f"{hook.url}/am", "kind": "alertmanager"}
    with collector(tmp_path, ops={"url": hook.url}, am=alertmanager) as served:
        Outage(served, "a", "b", "c")
        eventually(lambda: any(one["incidents"][0]["cause"] == "availability-drop" for one in hook.bodies()))
        (drop,) = served.incidents(cause="availability-drop")
        served.client.ack(drop["id"])
        assert [one["acknowledged"] for one in served.client.status()["problems"]] == [True]
        before = hook.bodies()
        Outage(served, "d", "e")
        worse = eventually(lambda: [one for one in hook.bodies()[len(before) :] if len(one["hosts"]) == 5])[0]
        assert worse["status"] == "worse"
        # A pager stays quiet for a key that someone has acknowledged.
        assert {key for one in hook.bodies() for key in one["keys"]} > {key for one in before for key in one["keys"]}
        assert served.client.incident(drop["id"])["acknowledged"] is None
        assert served.incidents(hosts="e", cause="cuda-unavailable")[0]["acknowledged"] is None
        eventually(lambda: any("outgrew" in one["labels"] for body in hook.bodies("/am/api/v2/alerts") for one in body))
        served.client.ack(drop["id"])
        assert served.client.incident(drop["id"])["acknowledged"]


def test_an_acknowledgement_does_not_cover_another_gpu_of_the_host(served):
    start = now() - 5 * MINUTE
    send_host(served, "a", 5, start=start, events=[xid_at(4.5, 0, 119, start=start)])
    served.client.analyze()
    served.client.ack("a")
    served.send("a", events=[xid_at(5.1, 1, 119, start=start)])
    assert not all(one["acknowledged"] for one in served.incidents())


@pytest.mark.parametrize("accepted", [sizes.MAX_BYTES, 4000])
async def test_a_page_about_any_number_of_hosts_gets_through(hook, accepted):
    hook.most_bytes = accepted
    hosts = [f"ip-10-{n // 250}-{n % 250}-7.ec2.internal" for n in range(12_500)]
    incident = {"cause": "availability-drop", "hosts": hosts, "subjects": [{"host": host} for host in hosts]}
    details = {"hosts": hosts, "incidents": [incident] * 3}
    await WebhookSender(Endpoint(URL(hook.url))).send(
        Message("firing", now(), "title", "text", "critical", "key", ["key"], details=details), None
    )
    (body,) = hook.bodies()
    assert (body["title"], body["shortened"], len(body["hosts"]) + body["hosts_left_out"]) == ("title", True, 12_500)
    assert (len(body["incidents"]), len(hook.refused)) == ((3, 0) if accepted == sizes.MAX_BYTES else (0, 1))


def test_alertmanager_gets_every_alert_in_bounded_requests():
    alerts = [{"labels": {"incident": str(number)}, "annotations": {"text": "x" * 900}} for number in range(1100)]
    batches = list(sizes.batches(alerts))
    assert [alert for batch in batches for alert in batch] == alerts
    assert max(len(json.dumps(batch, separators=",:")) for batch in batches) <= sizes.MAX_BYTES


@pytest.mark.parametrize("as_date", [False, True])
async def test_retry_after_is_honoured_in_both_its_forms(hook, as_date):
    hook.status, hook.headers["Retry-After"] = 429, formatdate(time.time() + 300, usegmt=True) if as_date else "300"
    with pytest.raises(NotSent) as refusal:
        await Endpoint(URL(hook.url)).call({})
    assert 240 < refusal.value.retry_after <= 300


@pytest.mark.parametrize(
    "url",
    [
        f"https://discord.com/api/webhooks/{'1' * 18}/{'a' * 64}",
        "https://chat.googleapis.com/v1/spaces/AAAA/messages?key=k&token=t",
    ],
)
def test_a_chat_service_gets_its_own_format_unless_told_otherwise(url):
    settings = Settings(notify={"chat": NotifySettings(url=url), "raw": NotifySettings(url=url, kind="webhook")})
    assert [one.kind for one in destinations.from_settings(settings)] == ["apprise", "webhook"]


async def test_a_teams_workflow_gets_a_card_beside_the_usual_fields(hook, monkeypatch):
    monkeypatch.setattr(webhook, "_WORKFLOW_HOSTS", (*webhook._WORKFLOW_HOSTS, "127.0.0.1"))
    await WebhookSender(Endpoint(URL(hook.url))).send(
        Message("firing", now(), "title", "a\nb", "critical", "k", []), None
    )
    (body,) = hook.bodies()
    assert [block["text"] for block in body["attachments"][0]["content"]["body"]] == ["title", "a", "b"]
    assert (body["type"], body["status"]) == ("message", "firing")


def test_hosts_that_cannot_be_diagnosed_are_unknown_and_page(tmp_path, hook, monkeypatch):
    monkeypatch.setattr(diagnose, "diagnose", lambda *_: 1 / 0)
    with collector(tmp_path, pager={"url": hook.url, "severity": "critical"}) as served:
        Outage(served, "a", "b")
        assert "The diagnosis of 2 hosts fails" in hook.wait(1)[0]["text"]
        send_host(served, "a", 1, start=now())
        assert served.client.status()["gpus"]["available"] == 0
        assert served.request("GET", "/healthz", role=None).status == 503


def test_a_dead_loop_is_told_to_every_route_and_fails_the_health_check(tmp_path, hook, monkeypatch):
    async def dies(_):
        await asyncio.sleep(0.1)
        raise RuntimeError("out of threads")

    with monkeypatch.context() as patched:
        patched.setattr(Housekeeper, "run_forever", dies)
        patched.setattr(server, "RESTART_AFTER_ALERT_SECONDS", 600)
        served = collector(tmp_path, ops={"url": hook.url, "pools": "train", "owners": "hardware"})
        with served:
            (page,) = hook.wait(1)
            assert page["title"].startswith("[CRITICAL] collector-fault") and "out of threads" in page["text"]
            assert served.request("GET", "/healthz", role=None).status == 503
            assert "housekeeping loop has died" in served.command("status").output
    with served:
        assert (hook.wait(2)[1]["status"], hook.bodies()[1]["thread"]) == ("resolved", page["thread"])
        assert served.request("GET", "/healthz", role=None).status == 200


def test_metrics_count_a_critical_child_that_status_shows(served):
    start = now() - 20 * MINUTE
    for host in "abcd":
        send_host(served, host, 20, start=start, fails=[(10, 20)])
    send_host(served, "e", 20, start=start, events=[xid_at(10, 0, 119, start=start)])
    (child,) = served.incidents(cause="gsp-timeout")
    assert child["parent"]
    shown = [one["cause"] for one in served.client.status()["problems"] if one["severity"] == "critical"]
    assert "gsp-timeout" in shown and scrape(served)("open_incidents", severity="critical") == [len(shown)]


def test_a_writer_that_hangs_is_paged_although_the_page_cannot_be_saved(tmp_path, hook, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(queue, "LONGEST_COMMIT_SECONDS", 0)
    monkeypatch.setattr(outbox, "SAVE_SECONDS", 0.01)
    monkeypatch.setattr(Writer, "_check_room", lambda _: released.wait())
    with collector(tmp_path, ops={"url": hook.url}) as served, ThreadPoolExecutor() as pool:
        sent = pool.submit(send_host, served, "a", 1, start=now())
        try:
            assert "A commit has not finished" in hook.wait(1)[0]["text"]
            assert served.client.status()["hosts"]["total"] == 0
        finally:
            released.set()
        sent.result()
