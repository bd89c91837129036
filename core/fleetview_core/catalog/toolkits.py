"""Compatibility tables: CUDA toolkits, drivers, GPU architectures and PyTorch's official builds."""

import re

Version = tuple[int, ...]


def version(text: str | None) -> Version:
    """The leading numbers of `2.5.1+cu121` or `535.54.03`; empty if there are none."""
    found = re.match(r"\d{1,6}(\.\d{1,6})*", (text or "").strip())
    return tuple(map(int, found[0].split("."))) if found else ()


def spelled(numbers: Version) -> str:
    return ".".join(map(str, numbers))


def cuda_of_tag(tag: str) -> str:
    """`121` and `92`, from cu121 and cu92, are 12.1 and 9.2; `12` is any 12."""
    return tag if tag in ("10", "11", "12", "13", "14") else f"{tag[:-1]}.{tag[-1]}"


# The Linux driver that each toolkit shipped with. PTX from a toolkit needs at least this one.
SHIPPED_DRIVER: dict[Version, str] = {
    (9, 0): "384.81",
    (9, 2): "396.26",
    (10, 0): "410.48",
    (10, 1): "418.39",
    (10, 2): "440.33",
    (11, 0): "450.51.05",
    (11, 1): "455.23",
    (11, 2): "460.27.03",
    (11, 3): "465.19.01",
    (11, 4): "470.42.01",
    (11, 5): "495.29.05",
    (11, 6): "510.39.01",
    (11, 7): "515.43.04",
    (11, 8): "520.61.05",
    (12, 0): "525.60.13",
    (12, 1): "530.30.02",
    (12, 2): "535.54.03",
    (12, 3): "545.23.06",
    (12, 4): "550.54.14",
    (12, 5): "555.42.02",
    (12, 6): "560.28.03",
    (12, 8): "570.26",
    (12, 9): "575.51.03",
    (13, 0): "580.65.06",
    (13, 1): "590",
    (13, 2): "595.45.04",
}
# From CUDA 11 on, compiled kernels run on any driver of the same major release.
DRIVER_FLOOR = {11: "450.80.02", 12: "525.60.13", 13: "580"}

OLDEST_CAPABILITY = {9: (3, 0), 10: (3, 0), 11: (3, 5), 12: (5, 0), 13: (7, 5)}
# By a capability's major number: the first toolkit whose libraries have kernels for it.
FIRST_TOOLKIT = {8: (11, 0), 9: (11, 8), 10: (12, 8), 11: (13, 0), 12: (12, 8)}
# By a capability's major number: the last driver branch that supports it.
LAST_DRIVER = {3: 470, 5: 580, 6: 580}
NEWEST_CAPABILITY = (12, 1)
# Jetson parts do not run their family's cubins; 7.2 and 8.7 do from CUDA 13.2.
JETSON = ((5, 3), (6, 2), (7, 2), (8, 7))

# For text that names a model only. A live GPU is asked instead. The first match wins.
_MODELS = {
    "12.1": r"GB10|DGX Spark",
    "12.0": r"RTX ?50[5-9]0|RTX PRO \d{4}",
    "11.0": r"Jetson (AGX )?Thor",
    "10.3": r"G?B300",
    "10.0": r"G?B[12]00",
    "9.0": r"G?H[128]00|H20",
    "8.9": r"L40?S?|L20|RTX ?40[5-9]0|RTX ?\d{4} (SFF )?Ada",
    "8.7": r"Orin",
    "8.6": r"A10G?|A16|A40|(RTX )?A[2456][05]00|RTX ?30[5-9]0",
    "8.0": r"A[18]00|A30",
    "7.5": r"T4|RTX ?20[678]0|GTX ?16[356]0|Quadro RTX \d000|TITAN RTX",
    "7.0": r"V100S?|TITAN V",
    "6.1": r"P40?|GTX? ?10[35678]0|TITAN Xp|Quadro P\d{3,4}|MX[123]\d0",
    "6.0": r"P100",
    "5.2": r"M[46]0|GTX ?9[5-8]0(?!M)",
    "5.0": r"M10|GTX ?750|9[2-6]0MX?",
    "3.7": r"K80",
    "3.5": r"K[24]0[cm]?|GTX ?780|GT ?7[13]0",
}
MODEL = re.compile("|".join(rf"(?<![\w.])(?:{pattern})(?: ?Ti)?(?![A-Za-z0-9])" for pattern in _MODELS.values()))


def capability_of(model: str | None) -> Version:
    for capability, pattern in _MODELS.items():
        if re.search(rf"(?<![A-Za-z0-9])(?:{pattern})(?: ?Ti)?(?![A-Za-z0-9])", model or "", re.IGNORECASE):
            return version(capability)
    return ()


def is_desktop_card(model: str | None) -> bool:
    return bool(
        re.search(r"GeForce|RTX|GTX|Quadro|TITAN|\bT(400|5[05]0|600|1[02]00|2000)\b", model or "", re.IGNORECASE)
    )


# Official Linux x86-64 wheels: first and last torch release, CUDA, and architectures (c marks PTX).
_TORCH_WHEELS = (
    ("1.4", "1.5", "10.1", "37 50 60 61 70 75 c37"),
    ("1.5", "1.5", "10.2", "37 50 60 61 70 75 c37"),
    ("1.6", "1.7", "10.1 10.2", "37 50 60 70 75"),
    ("1.7", "1.7", "11.0", "37 50 60 70 75 80"),
    ("1.8", "1.12", "10.2", "37 50 60 70"),
    ("1.8", "1.10", "11.1", "37 50 60 70 75 80 86"),
    ("1.10", "1.12", "11.3", "37 50 60 70 75 80 86"),
    ("1.11", "1.11", "11.5", "37 50 60 70 75 80 86"),
    ("1.12", "1.13", "11.6", "37 50 60 70 75 80 86"),
    ("1.13", "2.0", "11.7", "37 50 60 70 75 80 86"),
    ("2.0", "2.7", "11.8", "37 50 60 70 75 80 86 90"),
    ("2.1", "2.5", "12.1", "50 60 70 75 80 86 90"),
    ("2.4", "2.6", "12.4", "50 60 70 75 80 86 90"),
    ("2.6", "2.14", "12.6", "50 60 70 75 80 86 90"),
    ("2.7", "2.7", "12.8", "75 80 86 90 100 120 c120"),
    ("2.8", "2.10", "12.8", "70 75 80 86 90 100 120"),
    ("2.8", "2.10", "12.9", "70 75 80 86 90 100 120 c120"),
    ("2.11", "2.11", "12.8", "75 80 86 90 100 120"),
    ("2.9", "2.10", "13.0", "75 80 86 90 100 120 c120"),
    ("2.11", "2.14", "13.0", "75 80 86 90 100 120"),
    ("2.12", "2.14", "13.2", "75 80 86 90 100 120"),
)
_RELEASES = [(1, minor) for minor in range(4, 14)] + [(2, minor) for minor in range(15)]
# By torch release and CUDA, newest first.
TORCH_ARCHITECTURES: dict[tuple[Version, Version], tuple[str, ...]] = dict(
    sorted(
        (
            ((release, version(cuda)), tuple(f"compute_{a[1:]}" if a[0] == "c" else f"sm_{a}" for a in archs.split()))
            for first, last, cudas, archs in _TORCH_WHEELS
            for release in _RELEASES
            if version(first) <= release <= version(last)
            for cuda in cudas.split()
        ),
        reverse=True,
    )
)
_PYPI_CUDA_FROM = {(2, 11): "13.0", (2, 8): "12.8", (2, 7): "12.6", (2, 5): "12.4", (2, 1): "12.1", (1, 13): "11.7"}


def cuda_of_pypi_torch(release: Version) -> str | None:
    """What a plain `pip install torch==...` brings on Linux."""
    if not (1, 5) <= release[:2] <= _RELEASES[-1]:
        return None
    return next((cuda for first, cuda in _PYPI_CUDA_FROM.items() if release >= first), "10.2")
