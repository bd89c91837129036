import pytest

from tests.releases.sites import SampleSite


@pytest.fixture
def site(tmp_path):
    with SampleSite(tmp_path) as made:
        yield made
