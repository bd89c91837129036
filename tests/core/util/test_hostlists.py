import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.util import hostlists
from fleetview_core.util.errors import FleetviewError


@given(st.sets(st.builds("{}{:03}".format, st.sampled_from(["gpu", "a1-n"]), st.integers(0, 120)), min_size=1))
def test_host_lists_fold_and_expand_back(names):
    assert set(hostlists.expand(hostlists.fold(names))) == names


@given(st.sets(st.tuples(*[st.sampled_from(["0", "1", "2", "02", "10"])] * 3), min_size=1), st.booleans())
def test_names_with_several_numbers_fold_and_expand_back(numbers, is_address):
    names = {("ip-10-{}-{}-{}.ec2.internal" if is_address else "r{}c{}n{}").format(*own) for own in numbers}
    assert set(hostlists.expand(hostlists.fold(names))) == names


def test_addresses_fold_only_at_their_end():
    names = [f"ip-10-{b}-{c}-{d}.ec2.internal" for b, c, d in [(1, 2, 3), (1, 2, 4), (1, 9, 3), (2, 2, 3)]]
    assert hostlists.fold(names) == "ip-10-1-2-[3-4].ec2.internal,ip-10-1-9-3.ec2.internal,ip-10-2-2-3.ec2.internal"


def test_odd_host_names_are_not_taken_for_operators():
    assert hostlists.fold(["gpu1", "gpu2", "a!b[", "@all"]) == "gpu[1-2],@all,a!b["


@pytest.mark.parametrize("hostlist", ["gpu[1-", "gpu[1-999999999]", "a[1-999]b[1-999]"])
def test_bad_or_huge_host_lists_are_refused(hostlist):
    with pytest.raises(FleetviewError, match="host list"):
        hostlists.expand(hostlist)
