"""What the release stored opens whole: this version answers as the release did."""

import lzma

import pytest

from fleetview_core.util.times import MINUTE
from tests.releases import questions, release
from tests.releases.comparison import assert_same
from tests.releases.sites import OPENED, SAMPLES, extract, recorded
from tests.rig.fleets import send_host


def test_the_data_folder_opens_whole_and_its_waiting_alerts_are_sent(site):
    questions.assert_as_released(site.open())
    assert_same(recorded("alerts"), questions.alerts(site, len(recorded("alerts"))))


@pytest.mark.slow
def test_nothing_is_paged_twice_and_a_page_of_the_release_is_resolved(site):
    (page,) = (alert for alert in recorded("alerts").values() if alert["title"].endswith("application-bug on gpu100"))
    questions.assert_as_released(site.open())
    site.collector.stop()
    questions.assert_as_released(site.start_collector())
    site.client.resolve(page["incidents"][0]["id"], by="ada")
    *waiting, resolution = site.hook.wait(len(recorded("alerts")) + 1)
    assert sorted(alert["id"] for alert in waiting) == sorted(recorded("alerts"))
    assert (resolution["status"], resolution["thread"], resolution["keys"]) == (
        "resolved",
        page["thread"],
        page["keys"],
    )


@pytest.mark.slow
def test_the_data_folder_takes_more_readings_and_goes_on_with_its_archive(site):
    before = site.open().count("samples")
    send_host(site, "gpu007", 1, start=OPENED, pool="train")
    send_host(site, "new", 5, start=OPENED - 5 * MINUTE)
    site.client.analyze()
    assert site.client.incidents(hosts="gpu007", cause="cuda-unavailable") == []
    assert site.client.archive_sync()["error"] is None
    assert site.count("samples") == before + 12
    archived = site.json("analyze", "--archive", site.folder / "archive", "--since", "2026-03-01T05:00Z")
    assert archived["readings"] == site.count("samples WHERE host != 'recorded'")


@pytest.mark.slow
def test_the_backup_is_restored_whole(site):
    backup = site.folder / "backup.tar"
    backup.write_bytes(lzma.decompress((SAMPLES / release.COMMIT / "backup.tar.xz").read_bytes()))
    assert site.run("restore", backup, "--data", site.data).returncode == 0
    extract("archive", site.folder / "archive")
    questions.assert_as_released(site.start_collector())


@pytest.mark.slow
def test_the_agents_spool_is_sent_whole_and_its_pause_holds(site):
    answers, released = questions.spooled(site.open()), recorded("agent")
    assert (answers["samples"], answers["events"]) == (released["samples"], released["events"])
    assert answers["agent status"]["paused_until"] == released["agent status"]["paused_until"] is not None


@pytest.mark.slow
def test_the_archive_is_read_whole(site):
    extract("archive", site.folder / "archive")
    assert_same(recorded("archive"), questions.archive(site))
