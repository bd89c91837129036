"""Why CUDA fails in a container."""

from fleetview_analysis.cuda.explanations import CONFIRMED, LIKELY, NO_GPU_FOUND, POSSIBLE, Explanation
from fleetview_core.catalog import causes
from fleetview_core.model.cuda_evidence import Scene
from fleetview_core.model.cuda_evidence import Sign as S

_NO_DRIVER_INSIDE = (S.NO_DRIVER_FOUND, S.SMI_MISSING, S.DRIVER_UNREACHABLE)
_BY_ENGINE = {
    "docker": "`nvidia-ctk runtime configure --runtime=docker`, and restart Docker",
    "containerd": "`nvidia-ctk runtime configure --runtime=containerd`, and restart containerd",
    "cri-o": "`nvidia-ctk runtime configure --runtime=crio`, and restart CRI-O",
    "podman": "`nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`",
}
_HOW_TO_ASK = {
    "docker": "Start it with `--gpus all`; in Compose, reserve a device with `capabilities: [gpu]`.",
    "podman": "Start it with `--device nvidia.com/gpu=all`.",
    **dict.fromkeys(
        ("containerd", "cri-o"),
        "Give the pod an nvidia.com/gpu limit, and `runtimeClassName: nvidia` unless that runtime is the default.",
    ),
}


def runtime_missing(scene: Scene) -> Explanation | None:
    command = _BY_ENGINE.get(scene.engine or "")
    fix = f"Install nvidia-container-toolkit on the host, run {command}." if command else None
    cause, grounds = causes.CONTAINER_RUNTIME_MISSING, (S.RUNTIME_ERROR, S.RUNTIME_UNREGISTERED, S.HOOK_FOUND_NO_DRIVER)
    if scene.has(S.RUNTIME_ERROR):
        return Explanation(cause, CONFIRMED, "The container engine has no working NVIDIA runtime", grounds, fix)
    if scene.has(S.HOOK_FOUND_NO_DRIVER) and scene.has(S.NVML_WORKS):
        summary = "The engine cannot see the host's driver, as happens with Docker Desktop and snap packages"
        return Explanation(cause, LIKELY, summary, grounds, f"Use the native engine. {fix or cause.fix}")
    if (
        scene.has(S.RUNTIME_UNREGISTERED)
        and scene.has(*NO_GPU_FOUND, *_NO_DRIVER_INSIDE)
        and not scene.has(S.RUNTIME_REGISTERED)
    ):
        summary = "The container has no GPU, and the nvidia runtime is not registered with its engine"
        also = "" if scene.has(S.GPU_REQUESTED) else f" {_HOW_TO_ASK.get(scene.engine or '', '')}"
        return Explanation(cause, LIKELY, summary, (*grounds, *NO_GPU_FOUND), fix and fix + also)
    return None


def revoked(scene: Scene) -> Explanation | None:
    grounds = (S.DEVICE_DENIED, S.NVML_UNKNOWN_ERROR, S.RELOADED, S.WORKED_BEFORE, *NO_GPU_FOUND)
    cause, step = causes.CONTAINER_GPU_REVOKED, "journalctl _PID=1 | grep -i reload  (on the host)"
    summary = "The container's access to its GPUs was taken away while it ran"
    if scene.has(S.DEVICE_DENIED, S.NVML_UNKNOWN_ERROR):
        sure = scene.has(S.IN_CONTAINER) and scene.has(S.RELOADED, S.DEVICE_DENIED)
        confidence = CONFIRMED if sure else LIKELY if scene.has(S.IN_CONTAINER) else POSSIBLE
        return Explanation(cause, confidence, summary, grounds, next_step=None if sure else step)
    lost = scene.has(S.CUDA_UNAVAILABLE, S.NO_DEVICE, S.UNKNOWN_ERROR, S.NO_GPUS_LISTED) and not scene.has(S.SUSPENDED)
    if scene.has(S.IN_CONTAINER) and lost and scene.has(S.WORKED_BEFORE, S.RELOADED):
        return Explanation(cause, LIKELY, summary, grounds, next_step=step)
    return None


def at_risk(scene: Scene) -> Explanation | None:
    if scene.has(S.UNKNOWN_TO_SYSTEMD) and not scene.has(S.DEVICE_DENIED, S.NVML_UNKNOWN_ERROR):
        return Explanation(
            causes.CONTAINER_GPU_AT_RISK, LIKELY, causes.CONTAINER_GPU_AT_RISK.title, (S.UNKNOWN_TO_SYSTEMD,)
        )
    return None


def perhaps_revoked(scene: Scene) -> Explanation | None:
    """With the driver's libraries in place and no word on whether it ever worked, it is a candidate."""
    if (
        scene.has(S.IN_CONTAINER)
        and scene.has(S.CUDA_UNAVAILABLE, S.NO_DEVICE)
        and not scene.has(S.NO_DRIVER_FOUND, S.DRIVER_UNREACHABLE)
    ):
        summary = "If it had its GPUs when it started, its access has been taken away since"
        return Explanation(causes.CONTAINER_GPU_REVOKED, POSSIBLE, summary, NO_GPU_FOUND)
    return None


def not_requested(scene: Scene) -> Explanation | None:
    if not scene.has(S.IN_CONTAINER) or not scene.has(*NO_GPU_FOUND, *_NO_DRIVER_INSIDE, S.NO_GPUS_LISTED):
        return None
    if scene.has(S.CUDA_STARTS, S.KERNEL_RAN) and not scene.has(*NO_GPU_FOUND):
        return None
    cause, grounds = causes.CONTAINER_GPU_NOT_REQUESTED, (S.GPU_NOT_REQUESTED, *_NO_DRIVER_INSIDE, *NO_GPU_FOUND)
    fix = _HOW_TO_ASK.get(scene.engine or "")
    if scene.has(S.GPU_NOT_REQUESTED):
        return Explanation(cause, CONFIRMED, cause.title, grounds, fix)
    # "Insufficient" is also what the CUDA runtime says when it finds no driver at all.
    confidence = (
        LIKELY if scene.has(*_NO_DRIVER_INSIDE, S.DRIVER_INSUFFICIENT) and not scene.has(S.GPU_REQUESTED) else POSSIBLE
    )
    summary = "No driver or GPU was passed into the container"
    return Explanation(cause, confidence, summary, grounds, fix, next_step="ls /dev/nvidia*  (in the container)")
