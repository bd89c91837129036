import io
import os
import shutil
import subprocess
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleetview_core.model.software import Build
from fleetview_core.parsers import builds

# Taken at import, before the tests' own settings hide it.
REAL_WHEEL = os.environ.get("TEST_TORCH_WHEEL")


def read(machine):
    return builds.read(builds.Folder(machine.root / "site"))


def test_torch(machine):
    machine.install_torch("site", "2.5.1+cu121", "12.1", "sm_50 sm_90a compute_90")
    assert read(machine) == [Build("torch", "2.5.1+cu121", "12.1", architectures=("sm_50", "sm_90a", "compute_90"))]
    machine.install_torch("site", "2.5.1", None, "")
    assert read(machine) == [Build("torch", "2.5.1", cpu_only=True)]


def test_jax_tensorflow_and_cupy(machine):
    for name in ("jaxlib-0.4.30", "jax_cuda12_plugin-0.4.30", "tensorflow-2.15.0", "cupy_cuda11x-12.3.0"):
        machine.write(f"site/{name}.dist-info/METADATA", "")
    info = (
        "build_info = OrderedDict([('cuda_compute_capabilities', ['sm_70', 'compute_80']), ('cuda_version', '12.2')])"
    )
    machine.write("site/tensorflow/python/platform/build_info.py", info)
    assert read(machine) == [
        Build("jax", "0.4.30", "12"),
        Build("tensorflow", "2.15.0", "12.2", architectures=("sm_70", "compute_80", "sm_80")),
        Build("cupy", "12.3.0", "11"),
    ]


def test_a_pipe_in_place_of_a_file_is_not_opened(machine):
    (machine.root / "site/torch").mkdir(parents=True)
    os.mkfifo(machine.root / "site/torch/version.py")
    with pytest.raises(OSError, match="not a regular file"):
        read(machine)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    folder = tmp_path_factory.mktemp("fatbin")
    (folder / "k.cu").write_text("__global__ void k(int *x) { *x = 1; }")
    targets = [
        f"-gencode=arch=compute_{arch},code={code}"
        for arch, code in (("80", "sm_80"), ("90a", "sm_90a"), ("80", "compute_80"))
    ]
    subprocess.run(["nvcc", *targets, "-c", "k.cu", "-o", "k.o"], cwd=folder, check=True)
    return (folder / "k.o").read_bytes()


def test_a_fatbin_from_nvcc_whole_and_damaged(compiled):
    assert builds.fatbin_architectures(io.BytesIO(compiled)) == ("sm_80", "sm_90a", "compute_80")

    @given(
        st.integers(0, 200),
        st.binary(min_size=1, max_size=8),
        st.sampled_from([0, compiled.index(b"\x50\xed\x55\xba")]),
    )
    def damaged(offset, junk, start):
        content = compiled[: start + offset] + junk + compiled[start + offset + len(junk) :]
        assert all(name.startswith(("sm_", "compute_")) for name in builds.fatbin_architectures(io.BytesIO(content)))

    damaged()


@pytest.mark.skipif(not REAL_WHEEL, reason="TEST_TORCH_WHEEL does not name a CUDA wheel of torch")
def test_a_real_wheels_own_list_agrees_with_its_kernels(tmp_path):
    with zipfile.ZipFile(REAL_WHEEL) as wheel:
        (build,) = builds.read(builds.Wheel(wheel))
        library = wheel.extract("torch/lib/libtorch_cuda.so", tmp_path)
    with open(library, "rb") as file:  # noqa: PTH123
        assert set(builds.fatbin_architectures(file)) == set(build.architectures) != set()
    os.remove(library)  # noqa: PTH107
    assert build.version.partition("+")[0] in REAL_WHEEL and build.cuda
