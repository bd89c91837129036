import pytest
from click.testing import CliRunner

from fleetview.main import main


@pytest.mark.parametrize(
    ("known_to_systemd", "code", "said"), [(True, 0, "No container"), (False, 1, "Container train would lose")]
)
def test_a_container_at_risk_is_named_without_a_driver(machine, known_to_systemd, code, said):
    machine.start_container("train", 10, gpus=[0], known_to_systemd=known_to_systemd)
    done = CliRunner().invoke(main, ["reload-check", "--host-root", str(machine.root)], catch_exceptions=False)
    assert (done.exit_code, said in done.output) == (code, True)
