import asyncio
import shutil
import subprocess
import time

import pytest

import fleetview
from fleetview_agent.export.telemetry import Encoder
from fleetview_collector.api import tls
from fleetview_collector.model.health import Health
from fleetview_core.client.discovery import Address
from fleetview_core.config.settings import CollectorSettings
from fleetview_core.model import wire
from fleetview_core.model.facts import HostFacts
from tests.rig.certificates import certificate
from tests.rig.facts import readings
from tests.rig.programs import eventually


def post(served, token, host):
    body = Encoder(HostFacts(host), 1).metrics(readings(0, 0, 10))
    return served.request("POST", wire.METRICS_PATH, body, role=None, Authorization=f"Bearer {token}").status


@pytest.mark.slow
def test_tls_with_the_operators_certificate_and_its_renewal(site, machine, tmp_path):
    (chain, key), renewed = certificate(tmp_path, "first"), certificate(tmp_path, "second")
    collector = site.start(
        "collector", "--data", site.data, "--listen", "127.0.0.1:0", "--tls-cert", chain, "--tls-key", key
    )
    port = collector.wait_for(r"Listening on https://127.0.0.1:(\d+)")[1]
    site.url = f"https://localhost:{port}"
    site.environment["FLEETVIEW_CA_FILE"] = str(chain)
    agent = site.start_agent(machine)
    del site.environment["FLEETVIEW_CA_FILE"]
    eventually(lambda: site.json("status")["gpus"]["available"] == 4)
    assert "not trusted" in site.run("status", "--url", site.url).stderr
    assert "use https://" in site.run("status", "--url", f"http://localhost:{port}").stderr
    shutil.copy(renewed[0], chain)
    collector.wait_for("do not belong together")
    assert "The earlier certificate is still served" in site.json("status")["collector_errors"][0]
    shutil.copy(renewed[1], key)
    collector.wait_for("Serving the new certificate")
    assert site.run("status").returncode == 0
    assert site.run("status", "--url", site.url, "--ca-file", renewed[0]).returncode == 0
    assert not any(
        site.token(role) in program.output for role in ("agent", "operator") for program in (agent, collector)
    )


def test_expiry_is_told_beforehand_and_an_expired_renewal_is_not_served(tmp_path, monkeypatch, caplog):
    (chain, key), health, clock = certificate(tmp_path, "a"), Health(), time.time
    monkeypatch.setattr(tls, "CHECK_SECONDS", 0.01)

    async def told(words):
        for _ in range(2000):
            await asyncio.sleep(0.01)
            if words in (health.get("tls") or ""):
                break
        assert words in caplog.text

    async def watch():
        served = tls.Certificate(CollectorSettings(tls_cert=str(chain), tls_key=str(key)))
        task = asyncio.create_task(served.renew_forever(health))
        await asyncio.sleep(0.05)
        assert health.messages() == []
        with monkeypatch.context() as later:
            later.setattr(time, "time", lambda: clock() + 23 * 3600)
            await told("expires at")
        backdate = ["openssl", "x509", "-in", chain, "-signkey", key, "-days", "0", "-out", tmp_path / "old.pem"]
        await asyncio.to_thread(subprocess.run, backdate, check=True, capture_output=True)
        (tmp_path / "old.pem").replace(chain)
        await told("has expired. The earlier certificate is still served")
        task.cancel()

    asyncio.run(watch())


def test_a_key_of_another_certificate_is_refused(site, tmp_path):
    (chain, _), (_, key) = certificate(tmp_path, "a"), certificate(tmp_path, "b")
    assert "do not belong together" in site.run("collector", "--tls-cert", chain, "--tls-key", key).stderr


def test_plain_http_is_a_warning_off_loopback_only():
    assert [bool(Address.parse(url).exposure) for url in ("monitor", "localhost", "https://monitor")] == [
        True,
        False,
        False,
    ]
    with pytest.raises(fleetview.FleetviewError, match="takes no user") as refusal:
        Address.parse("http://u:secret@monitor")
    assert "secret" not in str(refusal.value)


def test_a_rotation_accepts_both_tokens_until_the_old_one_is_retired(served):
    old = served.token("agent")
    output = served.command("token", "rotate", "agent", "--data", served.data).output
    new = served.token("agent")
    assert (post(served, old, "a"), post(served, new, "a"), new in output) == (200, 200, False)
    assert served.command("token", "rotate", "agent", "--data", served.data).exit_code == 1
    served.command("token", "retire", "agent", "--data", served.data)
    eventually(lambda: post(served, old, "a") == 401)
    assert post(served, new, "a") == 200


def test_a_hosts_own_token_writes_that_host_alone_and_reads_nothing(served):
    served.command("token", "host", "gpu[1-2]", "--data", served.data)
    token = served.token("hosts/gpu1")
    assert (post(served, token, "gpu1"), post(served, token, "gpu2")) == (200, 403)
    assert [host["host"] for host in served.client.hosts()] == ["gpu1"]
    with pytest.raises(fleetview.FleetviewError, match="needs the viewer token"):
        fleetview.connect(served.url, token).status()
    served.command("token", "host", "gpu1", "--revoke", "--data", served.data)
    eventually(lambda: post(served, token, "gpu1") == 401)


def test_revoking_goes_on_past_a_host_that_has_no_token(served):
    served.command("token", "host", "gpu1", "gpu3", "--data", served.data)
    result = served.command("token", "host", "gpu[1-3]", "--revoke", "--data", served.data)
    assert (result.exit_code, list((served.data / "tokens/hosts").iterdir())) == (1, [])
    assert "no token to revoke for gpu2" in result.output
