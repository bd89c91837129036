import pytest

from fleetview_core.config import settings
from fleetview_core.util.errors import FleetviewError


def load(tmp_path, toml="# empty\n", environment=None, flags=None, encoding="utf-8"):
    (tmp_path / "s.toml").write_text(toml, encoding=encoding)
    return settings.load(flags, str(tmp_path / "s.toml"), environment or {})


def test_flags_outrank_the_environment_which_outranks_the_file(tmp_path):
    toml = '[agent]\npool = "file"\nhost = "file"\ninterval = "1m"\n'
    environment = {"FLEETVIEW_AGENT_POOL": "env", "FLEETVIEW_AGENT_HOST": "env", "FLEETVIEW_AGENT_SPOOL_MIB": "7"}
    agent = load(tmp_path, toml, environment, {"agent.host": "flag", "agent.pool": None}).agent
    assert (agent.host, agent.pool, agent.interval, agent.spool_mib) == ("flag", "env", 60, 7)


def test_a_token_file_flag_outranks_a_token_in_the_environment(tmp_path):
    loaded = load(tmp_path, environment={"FLEETVIEW_TOKEN": "abc"}, flags={"token_file": "/f"})
    assert (loaded.token, loaded.token_file) == (None, "/f")


@pytest.mark.parametrize(
    ("toml", "complaint"),
    [
        ("[agent]\nintervall = 5", "Unknown setting agent.intervall .* Did you mean agent.interval"),
        ("interval = 5", "Unknown setting interval .* Did you mean agent.interval"),
        ("[colector]", "Unknown setting colector"),
        ("[agent]\ninterval = -1", "Bad value for agent.interval"),
        ('[agent]\ninterval = "soon"', "agent.interval .* not a duration"),
        ('[xid.79]\nseverty = "info"', r"Unknown setting xid\.79\.severty"),
        ('[xid.79]\nseverity = "loud"', r"Bad value for xid\.79\.severity"),
        ('[xid.79]\ncause = "gpu-gone"', "'gpu-gone'. It takes: .*gpu-lost"),
        ('[notify.team]\nkind = "slack"', "'slack'. It takes: alertmanager, webhook, apprise"),
        ('[report.weekly]\nformat = "pdf"', "'pdf'. It takes: text, markdown"),
        ('[xid.all]\nseverity = "info"', "Unknown setting xid.all"),
        ("url = ", "not valid TOML"),
    ],
)
def test_a_wrong_key_or_value_is_named(tmp_path, toml, complaint):
    with pytest.raises(FleetviewError, match=complaint):
        load(tmp_path, toml)


@pytest.mark.parametrize("name", ["FLEETVIEW_AGENT_INTERVALL", "FLEETVIEW_TOKN", "FLEETVIEW_INTERVAL"])
def test_a_misspelt_variable_is_named(tmp_path, name):
    with pytest.raises(FleetviewError, match=name):
        load(tmp_path, environment={name: "1"})


def test_variables_that_kubernetes_sets_are_not_settings(tmp_path):
    names = ["FLEETVIEW_COLLECTOR_SERVICE_HOST", "FLEETVIEW_COLLECTOR_PORT_4318_TCP", "FLEETVIEW_PORT"]
    assert load(tmp_path, environment=dict.fromkeys(names, "x")) == settings.Settings()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    loaded = load(tmp_path, '[agent]\r\npool = “h100”\r\n[xid.31]\r\nseverity = "INFO"\r\n', encoding=encoding)
    assert (loaded.agent.pool, loaded.xid[31].severity) == ("h100", "info")


def test_a_named_file_must_exist():
    with pytest.raises(FleetviewError, match=r"/no/such\.toml.*No such file"):
        settings.load(environment={"FLEETVIEW_CONFIG": "/no/such.toml"})
