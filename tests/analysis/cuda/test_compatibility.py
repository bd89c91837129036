import pytest

from fleetview_analysis.cuda.compatibility import build_that_runs, fit
from fleetview_core.catalog.toolkits import capability_of, version
from fleetview_core.model.cuda_evidence import GpuInfo
from fleetview_core.model.software import Build


def outcome(build, capability, driver="600.10", model=None, compat=None):
    found = fit(build, GpuInfo(model, version(capability)), driver, compat)
    return found.cause.id if found.cause else {True: "runs", None: "unknown"}[found.runs]


@pytest.mark.parametrize(
    ("architectures", "cuda", "capability", "expected"),
    [
        ("sm_86", "12.1", "8.9", "runs"),
        ("sm_86", "12.1", "8.0", "arch-unsupported"),
        ("sm_80", "12.1", "8.7", "arch-unsupported"),
        ("sm_100", "12.8", "12.0", "arch-unsupported"),
        ("sm_70 compute_70", "12.1", "9.0", "runs"),
        ("sm_90a compute_90a", "12.8", "10.0", "arch-unsupported"),
        ("sm_100f", "13.0", "10.3", "runs"),
        ("compute_100f", "13.0", "12.0", "arch-unsupported"),
        ("sm_70 compute_37", "10.2", "8.0", "arch-unsupported"),
        ("sm_90 compute_90", "12.4", "12.0", "unknown"),
        ("sm_90", "13.0", "14.0", "unknown"),
        ("sm_90", "15.0", "9.0", "unknown"),
    ],
)
def test_kernels(architectures, cuda, capability, expected):
    assert outcome(Build("torch", "2.0.0a0", cuda, architectures=tuple(architectures.split())), capability) == expected


@pytest.mark.parametrize(
    ("architecture", "cuda", "driver", "compat", "model", "expected"),
    [
        ("sm_80", "12.8", "525.60.13", None, None, "runs"),
        ("sm_80", "12.1", "525", None, None, "runs"),
        ("sm_80", "12.1", "520.61.05", None, None, "driver-too-old"),
        ("compute_70", "12.8", "535.54.03", None, None, "driver-too-old"),
        ("sm_80", "13.9", "580.65.06", None, None, "runs"),
        ("sm_80", "13.0", None, None, None, "unknown"),
        ("sm_80", "13.0", "535.54.03", "580.65.06", "A100", "runs"),
        ("sm_80", "13.0", "535.54.03", "580.65.06", "GeForce RTX 3090", "forward-compat"),
        ("sm_80", "12.1", "580.65.06", "530.30.02", "A100", "forward-compat"),
    ],
)
def test_drivers(architecture, cuda, driver, compat, model, expected):
    assert (
        outcome(Build("torch", "2.0.0", cuda, architectures=(architecture,)), "8.0", driver, model, compat) == expected
    )


@pytest.mark.parametrize(
    ("build", "capability", "expected"),
    [
        (Build("torch", "2.8.0+cu128", "12.8"), "6.1", "arch-unsupported"),
        (Build("torch", "2.8.0+cu126", "12.6"), "6.1", "runs"),
        (Build("torch", "9.0.0+cu130", "13.0"), "9.0", "unknown"),
        (Build("jax", "0.7.0", "13"), "7.0", "arch-unsupported"),
        (Build("cupy", "13.0", "12"), "9.0", "runs"),
        (Build("torch", "2.8.0+cpu", cpu_only=True), "9.0", "cpu-only-build"),
    ],
)
def test_builds_known_by_version_alone(build, capability, expected):
    assert outcome(build, capability) == expected


def test_the_build_that_would_run():
    build = Build("torch", "2.5.1+cu121", "12.1")
    assert build_that_runs(build, GpuInfo(None, (12, 0)), "580.65") == "torch 2.7+cu128"
    assert build_that_runs(build, GpuInfo(None, (3, 7)), "470.57") == "torch 2.5+cu118"
    assert build_that_runs(build, GpuInfo(None, (3, 0)), "470.57") is None


def test_models_are_matched_whole():
    models = [
        "NVIDIA A100-SXM4-80GB",
        "A10G",
        "RTX A4000",
        "NVIDIA L40S",
        "GH200 480GB",
        "RTX 2080 Ti",
        "Quadro P400",
        "MI300",
    ]
    assert list(map(capability_of, models)) == [(8, 0), (8, 6), (8, 6), (8, 9), (9, 0), (7, 5), (6, 1), ()]
