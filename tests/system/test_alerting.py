"""Alerts and /metrics against Debian's Alertmanager and Prometheus, and mail over SMTP."""

import json
import subprocess
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from fleetview_core.catalog.metrics import GPU_METRICS
from fleetview_core.config.alert_settings import NotifySettings
from fleetview_core.model.facts import Reading
from fleetview_core.util.times import MINUTE, now
from tests.rig.fleets import send_host
from tests.rig.programs import eventually
from tests.rig.receivers import AT_ONCE, Hook, Mailbox, Outage
from tests.rig.served import Served
from tests.system.debian_servers import USES_APT_OR_DIST, free_address, get, running, unpacked

pytestmark = [pytest.mark.system, USES_APT_OR_DIST]


def test_alertmanager_receives_groups_and_resolves(tmp_path, monkeypatch):
    monkeypatch.setattr("fleetview_collector.alerting.delivery.RESEND_EVERY", 1)
    address = free_address()
    notify = {"am": NotifySettings(kind="alertmanager", url=f"http://{address}", severity="critical")}

    def alertmanager():
        config = {
            "route": {"receiver": "hook", "group_by": ["alertname"], "group_wait": "2s", "group_interval": "1s"},
            "receivers": [{"name": "hook", "webhook_configs": [{"url": f"{hook.url}/", "send_resolved": True}]}],
        }
        return running(
            "prometheus-alertmanager", tmp_path, address, config, "--cluster.listen-address=", "--storage.path=am"
        )

    def active():
        return json.loads(get(f"http://{address}/api/v2/alerts"))

    with Hook() as hook, Served(tmp_path / "data", alerts=replace(AT_ONCE, group_wait=1), notify=notify) as served:
        # Two hosts are too few for a parent, so the grouping is Alertmanager's own.
        outage = Outage(served, "gpu01", "gpu02", pool="train")
        eventually(lambda: "connection refused" in str(served.client.status()["collector_errors"]))
        with alertmanager():
            group = hook.wait(1)[0]
            assert (group["status"], group["groupLabels"]) == ("firing", {"alertname": "cuda-unavailable"})
            assert sorted(alert["labels"]["host"] for alert in group["alerts"]) == ["gpu01", "gpu02"]
            assert (group["commonLabels"]["pool"], group["commonLabels"]["severity"]) == ("train", "critical")
            assert "570.86" in group["commonAnnotations"]["changed"]
            assert group["commonAnnotations"]["fix"] == served.incidents()[0]["fix"]
        hook.requests.clear()
        with alertmanager():
            again = hook.wait(1)[0]
            assert [one["fingerprint"] for one in again["alerts"]] == [one["fingerprint"] for one in group["alerts"]]
            outage.end()
            eventually(lambda: hook.bodies()[-1]["status"] == "resolved")
            assert active() == []
            assert served.command("notify", "test").exit_code == 0
            assert [alert["labels"]["alertname"] for alert in active()] == ["fleetview-test"]


def test_prometheus_scrapes_the_collector(tmp_path, served):
    Outage(served, "gpu01", pool="train")
    everything = {metric.key: 0 for metric in GPU_METRICS} | {"cuda_available": 1, "power": 71_500}
    served.send('odd"name', interval=MINUTE, readings=[Reading("GPU-1", now(), everything)])
    job = {
        "job_name": "fleetview",
        "scrape_interval": "1s",
        "params": {"gpus": ["true"]},
        "authorization": {"credentials_file": str(served.data / "tokens/viewer")},
        "static_configs": [{"targets": [served.url.removeprefix("http://")]}],
    }
    address = free_address()

    def query(expression):
        answer = json.loads(get(f"http://{address}/api/v1/query?query={quote(expression)}"))
        return [float(row["value"][1]) for row in answer["data"]["result"]]

    with running("prometheus", tmp_path, address, {"scrape_configs": [job]}, "--storage.tsdb.path=tsdb"):
        assert eventually(lambda: query("up")) == [1]
        assert query('fleetview_gpus{pool="train",state="unavailable"}') == [2]
        assert query('fleetview_incidents{cause="cuda-unavailable",severity="critical"}') == [1]
        assert query("fleetview_gpu_power_watts") == [71.5]
    text = served.request("GET", "/metrics", role="viewer").body
    lint = subprocess.run(
        [unpacked("prometheus") / "usr/bin/promtool", "check", "metrics"], input=text, capture_output=True
    )
    assert lint.returncode == 0, lint.stderr


def test_a_scheduled_drift_report_arrives_by_mail(site):
    with Mailbox() as mailbox:
        settings = site.folder / "settings.toml"
        settings.write_text(
            '[report.daily-drift]\ncron = "*/2 * * * * *"\n'
            f'[notify.mail]\nurl = "{mailbox.url}"\nreports = ["daily-drift"]'
        )
        site.environment["FLEETVIEW_CONFIG"] = str(settings)
        site.start_collector()
        sender = Served(site.data)
        sender.url, start = site.url, now() - 120 * MINUTE
        for number in range(6):
            send_host(sender, f"gpu{number}", 120, drivers=[(0, "550.54" if number else "535.12")], start=start)

        def with_the_drift():
            pages = [(mail, part) for mail in list(mailbox.mails) if (part := mail.get_body(("html",)))]
            return [mail for mail, page in pages if "535.12" in page.get_content()]

        mail = eventually(with_the_drift)[0]
    assert mail["Subject"].startswith("fleetview report: daily-drift")
    assert "oncall@example.org" in mail["To"]
    (attachment,) = mail.iter_attachments()
    kept = site.data / "reports/daily-drift" / attachment.get_filename().removeprefix("daily-drift-")
    assert attachment.get_payload(decode=True) == kept.read_bytes()
    assert mailbox.address not in site.collector.output
