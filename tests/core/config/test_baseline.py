import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_analysis.drift.keys import KEYS
from fleetview_core.config import baseline
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.versions import Allowed

SIGNS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt, "==": operator.eq, "!=": operator.ne}
PART = st.sampled_from([0, 1, 2, 9, 10, 11, 99, 100, 570])


def spelled(numbers, width=1):
    return ".".join(f"{number:0{width}}" for number in numbers)


@given(
    st.lists(st.tuples(st.sampled_from(list(SIGNS)), st.lists(PART, min_size=1, max_size=3)), min_size=1, max_size=3),
    st.lists(PART, min_size=3, max_size=3),
    st.sampled_from(["", "-generic", "+cu121"]),
    st.integers(1, 2),
)
def test_a_range_agrees_with_comparing_numbers(bounds, version, suffix, width):
    within = all(SIGNS[sign](version[: len(end)], end) for sign, end in bounds)
    try:
        allowed = Allowed.parse(", ".join(sign + spelled(end) for sign, end in bounds))
    except FleetviewError as error:
        assert "no version is within" in str(error) and not within
    else:
        assert allowed.admits(spelled(version, width) + suffix) == within


@pytest.mark.parametrize(
    ("allowed", "inside", "outside"),
    [
        ("535.54.3", "535.54.03", "535.54.30"),
        ("700", "700.00", "70"),
        ("6.8.*", "6.8.0-51-generic", "6.80.0"),
        (">=6.8.0-51", "6.8.0-100-generic", "6.8.0-9-generic"),
        (">=5.14.0-427.13", "5.14.0-427.13.1.el9_4.x86_64", "5.14.0-427.el9.x86_64"),
        (">=96.00.9F", "96.00.A0.00.01", "96.00.99.00.01"),
        (">=22.04 <25", "Ubuntu 24.04.1 LTS", "Ubuntu 20.04.6 LTS"),
        (">=1", "1.17.3", "none"),
        ("Enabled", "enabled", "disabled"),
    ],
)
def test_values_as_hosts_report_them(allowed, inside, outside):
    assert (Allowed.parse(allowed).admits(inside), Allowed.parse(allowed).admits(outside)) == (True, False)


def test_the_narrowest_section_decides():
    declared = baseline.parse("""
        ignore = ["gpu.*"]
        cuda.version = 12.10
        driver.version = "550.*"
        [hosts."gpu[1-2]"]
        "driver.version" = ["570.*", ">=580"]
        [pool."train*"]
        driver.version = "560.*"
        gpu.ecc_mode = true
    """)
    canary, trainer, other = (
        declared.covering(*one, "H100") for one in [("gpu2", "train"), ("gpu3", "train-b"), ("x", None)]
    )
    assert [str(one.expectation("driver.version")) for one in (canary, trainer, other)] == [
        "570.* or >=580",
        "560.*",
        "550.*",
    ]
    assert [one.ignores("gpu.ecc_mode") for one in (trainer, other)] == [False, True]
    assert trainer.ignores("gpu.vbios") and trainer.expectation("gpu.ecc_mode").admits("enabled")
    assert not other.expectation("cuda.version").admits("12.1")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("driver.version = 550.54.15", "not valid TOML"),
        ('driver.verison = "1"', "unknown key driver.verison. Did you mean driver.version?"),
        ('[pool.a]\nignore = ["gpus.*"]', 'unknown key gpus.* in [pool."a"]'),
        ('[pool.a]\ndriver.version = ">=570, <550"', 'driver.version in [pool."a"]: no version is within'),
        ('driver.version = "~=550"', "driver.version: '~=550' is not a version range"),
        ('driver.version = "550 - 570"', "is not a version range"),
        ('driver.version = "=>550"', "is not a version range"),
        ('driver.version = ""', "driver.version: it is empty"),
        ("driver.version = []", "driver.version: it takes a value"),
        ('driver.version = "1"\n"driver.version" = "2"', "given twice"),
        ('pool = "train"', "needs a name"),
        ("ignore = 3", "takes a list of keys"),
        ('[hosts."gpu[1-"]\nignore = "os.name"', "not a host list"),
    ],
)
def test_a_mistake_is_named(text, said):
    with pytest.raises(FleetviewError) as refusal:
        baseline.parse(text).check_keys(KEYS)
    assert said in str(refusal.value)


@given(st.text(min_size=1), st.text(min_size=1), st.lists(st.text().filter(str.strip), min_size=1, max_size=2))
def test_what_is_written_admits_the_host_it_came_from(pool, model, values):
    text = baseline.write("h", pool, model, {"os.name": values}, [])
    expectation = baseline.parse(text).covering("h", pool, model).expectation("os.name")
    assert all(map(expectation.admits, values))
