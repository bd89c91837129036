"""Will this build run on this GPU with this driver? What is newer than the tables is unknown, never broken."""

import re
from dataclasses import dataclass

from fleetview_core.catalog import causes, toolkits
from fleetview_core.catalog.causes import Cause
from fleetview_core.catalog.toolkits import Version, spelled, version
from fleetview_core.model.cuda_evidence import GpuInfo
from fleetview_core.model.software import Build

_ARCHITECTURE = re.compile(r"(sm|compute)_(\d{1,2})(\d)([af]?)")


@dataclass(frozen=True)
class Fit:
    # None where it cannot be told.
    runs: bool | None
    reason: str = ""
    cause: Cause | None = None
    # It runs, but `reason` tells of a cost or a risk of compiling its kernels on the host.
    compiles_at_run_time: bool = False


def fit(build: Build, card: GpuInfo, driver: str | None, compat_library: str | None = None) -> Fit:
    if build.cpu_only:
        return Fit(False, "it was built without CUDA", causes.CPU_ONLY_BUILD)
    cuda = version(build.cuda)[:2]
    if not cuda or cuda[0] not in toolkits.OLDEST_CAPABILITY:
        return Fit(None, f"CUDA {build.cuda} is not in fleetview's tables" if cuda else "its CUDA version is not known")
    kernels = kernel_fit(build, card.capability)
    if compat_library and (refused := _compat_fit(compat_library, card, driver)):
        return refused
    needs_jit = kernels.runs is not False and _is_ptx_only(architectures_of(build), card.capability)
    parts = [kernels, driver_fit(cuda, compat_library or driver, needs_jit)]
    return min(parts, key=lambda part: ((False, None, True).index(part.runs), not part.reason))


def architectures_of(build: Build) -> tuple[str, ...]:
    """The build's own list outranks the table: a vendor's build can lack what the official one has."""
    official = toolkits.TORCH_ARCHITECTURES.get((version(build.version)[:2], version(build.cuda)[:2]), ())
    is_release = build.framework == "torch" and re.fullmatch(r"[\d.]+(\+cu\d+)?", build.version or "")
    return build.architectures or (official if is_release else ())


def kernel_fit(build: Build, capability: Version) -> Fit:
    if not capability:
        return Fit(None, "the GPU's compute capability is not known")
    gpu, cuda, listed = f"compute capability {spelled(capability)}", version(build.cuda)[:2], architectures_of(build)
    if any(_serves(name, capability) for name in listed if name.startswith("sm")):
        return Fit(True)
    if capability > toolkits.NEWEST_CAPABILITY:
        return Fit(None, f"{gpu} is newer than fleetview's tables")
    if listed and not any(_serves(name, capability) for name in listed):
        return Fit(False, f"it has kernels for {' '.join(listed)}, and none runs on {gpu}", causes.ARCH_UNSUPPORTED)
    if not cuda:
        from_ptx = Fit(True, "its kernels are compiled from PTX", compiles_at_run_time=True)
        return from_ptx if listed else Fit(None, "its CUDA version is not known")
    if capability < toolkits.OLDEST_CAPABILITY.get(cuda[0], ()):
        return Fit(False, f"CUDA {cuda[0]} has dropped {gpu}", causes.ARCH_UNSUPPORTED)
    first = toolkits.FIRST_TOOLKIT.get(capability[0], ())
    if cuda < first[: len(cuda)]:
        reason = f"CUDA {spelled(cuda)} is older than {gpu}, which its libraries support from {spelled(first)}"
        # From CUDA 11 on, cuBLAS and the rest carry PTX that a newer GPU may be able to use.
        return Fit(False, reason, causes.ARCH_UNSUPPORTED) if cuda < (11,) else Fit(None, reason)
    if listed:
        return Fit(True, "its kernels are compiled from PTX at first use, which is slow", compiles_at_run_time=True)
    if build.framework == "torch":
        return Fit(None, "its architectures are not in fleetview's tables; give its wheel or environment")
    return (
        Fit(True)
        if len(cuda) > 1 or cuda > first[:1]
        else Fit(True, f"if its CUDA is {spelled(first or cuda)} or later")
    )


def driver_fit(cuda: Version, driver: str | None, needs_jit: bool = False) -> Fit:
    have, shipped = version(driver), toolkits.SHIPPED_DRIVER.get(cuda)
    needed = toolkits.DRIVER_FLOOR.get(cuda[0]) if cuda != (11, 0) and not (needs_jit and shipped) else None
    needed = needed or shipped
    if not have or not needed:
        return Fit(
            None, f"CUDA {spelled(cuda)} is not in fleetview's tables" if have else "the driver's version is not known"
        )
    if have < version(needed)[: len(have)]:
        what = "its PTX" if needs_jit and needed == shipped else f"CUDA {spelled(cuda)}"
        return Fit(False, f"{what} needs driver {needed} or later, and the host has {driver}", causes.DRIVER_TOO_OLD)
    if shipped and have < version(shipped)[: len(have)]:
        return Fit(True, f"code that it compiles at run time may need driver {shipped}", compiles_at_run_time=True)
    return Fit(True)


def build_that_runs(build: Build, card: GpuInfo, driver: str | None) -> str | None:
    """An official PyTorch wheel: of the same release if one fits, else of the nearest."""
    if build.framework != "torch" or not card.capability:
        return None
    own, fitting = version(build.version)[:2], []
    for (release, cuda), architectures in toolkits.TORCH_ARCHITECTURES.items():
        candidate = Build("torch", spelled(release), spelled(cuda), architectures=architectures)
        if kernel_fit(candidate, card.capability) == Fit(True) and driver_fit(cuda, driver).runs is not False:
            fitting.append((release, cuda))
    if not fitting:
        return None
    later = [release for release, _ in fitting if own and release >= own]
    chosen = min(later) if later else fitting[0][0]
    cudas = [cuda for release, cuda in fitting if release == chosen]
    cuda = next((cuda for cuda in cudas if driver_fit(cuda, driver) == Fit(True)), cudas[-1])
    return f"torch {spelled(chosen)}+cu{cuda[0]}{cuda[1]}"


def fix_for(found: Fit, build: Build, card: GpuInfo, driver: str | None) -> str:
    assert found.cause
    better = build_that_runs(build, card, driver) if found.cause != causes.FORWARD_COMPAT else None
    return f"{found.cause.fix} The official {better} wheel would run." if better else found.cause.fix


def _compat_fit(library: str, card: GpuInfo, driver: str | None) -> Fit | None:
    if version(library)[:1] < version(driver)[:1]:
        return Fit(
            False, f"its compatibility libcuda {library} is older than the driver, {driver}", causes.FORWARD_COMPAT
        )
    if "geforce" in (card.model or "").lower() and version(library) != version(driver):
        return Fit(False, f"its compatibility libcuda {library} does not work on GeForce cards", causes.FORWARD_COMPAT)
    return None


def _is_ptx_only(architectures: tuple[str, ...], capability: Version) -> bool:
    serving = [name for name in architectures if capability and _serves(name, capability)]
    return bool(serving) and all(name.startswith("compute") for name in serving)


def _serves(architecture: str, capability: Version) -> bool:
    found = _ARCHITECTURE.fullmatch(architecture)
    if not found:
        return False
    built = int(found[2]), int(found[3])
    if built == capability or found[4] == "a":
        return built == capability
    if found[1] == "compute" and not found[4]:
        return capability >= built
    return capability[0] == built[0] and capability >= built and not {built, capability} & set(toolkits.JETSON)
