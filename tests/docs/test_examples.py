"""The output that the manual shows is what the commands print."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def refresh(*arguments):
    command = [sys.executable, "-m", "scripts.doc_examples", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_every_example_is_up_to_date():
    done = refresh("--check")
    assert done.returncode == 0, done.stdout + done.stderr


def test_stale_output_fails_the_check_until_it_is_refreshed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("Before.\n\n<!-- example: laptop -->\n```console\n$ fleetview --version\nstale\n```\n\nAfter.\n")
    stale = refresh("--check", page)
    assert (stale.returncode, "-stale" in stale.stdout) == (1, True)
    assert refresh(page).returncode == 0
    assert "$ fleetview --version\nfleetview, version" in page.read_text()
    assert page.read_text().endswith("```\n\nAfter.\n")
    assert refresh("--check", page).returncode == 0
