import contextlib

import pytest

from tests.rig.stepped import Stepped


@pytest.fixture
def fleet(tmp_path):
    with contextlib.closing(Stepped(tmp_path)) as made:
        yield made
