"""Every public name of the release still exists. `test_stored.py` covers the keys of the routes that only read."""

import pytest

from tests.releases import questions
from tests.releases.comparison import assert_same, keys
from tests.releases.sites import recorded

RELEASED = recorded("surface")


def assert_still_there(current):
    assert_same({part: RELEASED[part] for part in current}, current, ignored=set())


def test_commands_flags_settings_causes_and_client_methods(site):
    modules = "fleetview_core.config.settings", "fleetview_core.catalog.causes"
    assert_still_there(site.run_script("describe_surface.py", *modules))


@pytest.mark.slow
def test_views_metrics_and_routes(site):
    site.open()
    assert_still_there({"views": questions.columns(site), "metrics": questions.metrics(site)})
    assert set(RELEASED["requests"]) - keys(questions.other_requests(site)) == set()
    others = ["GET /healthz", "POST /api/v1/backup", "POST /v1/metrics", "POST /v1/logs"]
    answers = [site.request(*one.split(), role="agent" if " /v1/" in one else "operator") for one in others]
    assert [answer.status for answer in answers] == [200] * len(others)
    # The route exists, and says that the collector has been told to archive.
    assert b"--archive" in site.request("POST", "/api/v1/archive/stop", role="operator").body


@pytest.mark.slow
def test_the_json_of_commands(site):
    site.open().machine.lose(0)
    assert questions.missing_keys(site, questions.COMMANDS + questions.LOCAL_COMMANDS) == {}
