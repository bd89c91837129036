"""Runs a tensor operation in the caller's own interpreter, for `fleetview check --python`."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from fleetview_agent.sources.environments import tensor_test
from fleetview_core.util.errors import FleetviewError

PYTHON_SECONDS = 120


class TensorTest(NamedTuple):
    output: str
    is_wrong: bool = False


def run_tensor_test(python: str, gpu: str | None) -> TensorTest:
    """With `gpu` None, the interpreter sees the GPUs that the caller sees."""
    # JAX and TensorFlow take most of a GPU's memory unless told not to.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    environment |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
    try:
        done = subprocess.run(
            [python, "-c", Path(tensor_test.__file__).read_text()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            timeout=PYTHON_SECONDS,
        )
    except OSError as error:
        raise FleetviewError(f"Cannot run {python}: {error.strerror}.") from None
    except subprocess.TimeoutExpired as late:
        return TensorTest(f"{(late.stdout or b'').decode(errors='replace')}\nNo answer within {PYTHON_SECONDS} s")
    killed = f"\nKilled by signal {-done.returncode}" if done.returncode < 0 else ""
    return TensorTest(done.stdout.decode(errors="replace") + killed, done.returncode == tensor_test.WRONG_RESULT)
