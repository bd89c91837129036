"""Reads which framework builds an environment or wheel holds, without importing or running any of it."""

import os
import re
import stat
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from fleetview_core.catalog import toolkits
from fleetview_core.model.software import Build

MAX_TEXT_BYTES = 2**16
MAX_SCANNED_BYTES = 256 * 2**20
MAX_ENTRIES = 50_000

_ARCHITECTURE = rb"(?:sm|compute)_\d{2,3}[af]?"
_ARCHITECTURE_LIST = re.compile(rb"\x00(%b(?: %b){1,63})\x00" % (_ARCHITECTURE, _ARCHITECTURE))
_DISTRIBUTION = re.compile(r"([\w.]+)-(\d[\w.+]{0,60})\.dist-info")
_FATBIN_MAGIC = 0xBA55ED50
_SUFFIX_FLAGS = {0x100000: "a", 0x200000: "f"}


class Files(Protocol):
    def names(self) -> list[str]: ...
    def open(self, name: str) -> IO[bytes]: ...


class Folder:
    """A site-packages folder. It belongs to a user, so only regular files are read."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        with os.scandir(self._path) as entries:
            return [entry.name for _, entry in zip(range(MAX_ENTRIES), entries, strict=False)]

    def open(self, name: str) -> IO[bytes]:
        # Checked before, since opening a device can act on it, and after, since the name may have been swapped.
        if stat.S_ISREG((self._path / name).stat().st_mode):
            descriptor = os.open(self._path / name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                return os.fdopen(descriptor, "rb")
            os.close(descriptor)
        raise OSError(0, f"{name} is not a regular file")


class Wheel:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def names(self) -> list[str]:
        return list({name.partition("/")[0] for name in self._archive.namelist()})

    def open(self, name: str) -> IO[bytes]:
        try:
            return self._archive.open(name)
        except KeyError:
            raise FileNotFoundError(name) from None


def site_packages(path: Path) -> list[Path]:
    """Of an environment named by its folder, its Python, or a site-packages folder itself."""
    root = path.parent.parent if path.is_file() else path
    found = [
        folder
        for pattern in ("lib*/python*/*-packages", "local/lib/python*/*-packages")
        for folder in root.glob(pattern)
    ]
    return sorted({folder.resolve() for folder in found}) or ([path] if path.is_dir() else [])


def read(files: Files) -> list[Build]:
    names = files.names()
    installed = {found[1].lower(): found[2] for name in names if (found := _DISTRIBUTION.fullmatch(name))}
    builds = [_torch(files) if "torch" in names else None, _jax(installed), _tensorflow(files, installed)]
    builds += [_cupy(name, release) for name, release in installed.items() if name.startswith("cupy_cuda")]
    return [build for build in builds if build]


def _text(files: Files, name: str) -> str:
    try:
        with files.open(name) as file:
            return file.read(MAX_TEXT_BYTES).decode(errors="replace")
    except FileNotFoundError:
        return ""


def _torch(files: Files) -> Build | None:
    assigned = dict(
        re.findall(r"^(\w+)(?::[^=\n]+)? *= *['\"]?([\w.+-]{1,60})", _text(files, "torch/version.py"), re.MULTILINE)
    )
    if "__version__" not in assigned or assigned.get("hip", "None") != "None":
        return None
    cuda = toolkits.version(assigned.get("cuda"))[:2]
    if not cuda:
        return Build("torch", assigned["__version__"], cpu_only=assigned.get("cuda") == "None")
    return Build("torch", assigned["__version__"], toolkits.spelled(cuda), architectures=_architectures(files))


def _architectures(files: Files) -> tuple[str, ...]:
    """The list that `torch.cuda.get_arch_list()` returns is one plain string in this library."""
    try:
        with files.open("torch/lib/libtorch_python.so") as file:
            tail = b""
            for _ in range(MAX_SCANNED_BYTES >> 20):
                if not (chunk := file.read(2**20)):
                    break
                if found := _ARCHITECTURE_LIST.search(tail + chunk):
                    return tuple(found[1].decode().split())
                tail = chunk[-1024:]
    except FileNotFoundError:
        pass
    for name in ("libtorch_cuda_cu.so", "libtorch_cuda.so"):
        try:
            with files.open(f"torch/lib/{name}") as file:
                return fatbin_architectures(file)
        except FileNotFoundError:
            continue
    return ()


def fatbin_architectures(file: IO[bytes]) -> tuple[str, ...]:
    """Those that most of a library's kernels are built for. Vendor code linked into it adds stray others."""
    try:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
        containers = list(_containers(file, section["sh_offset"], section["sh_size"])) if section else []
    except (ELFError, struct.error, ValueError, OverflowError):
        return ()
    counts = Counter(architecture for container in containers for architecture in container)
    common = [name for name, count in counts.items() if count * 2 > len(containers)]
    return tuple(sorted(common, key=lambda name: (name[0] == "c", int(re.sub(r"\D", "", name)), name)))


def _containers(file: IO[bytes], position: int, size: int) -> Iterator[set[str]]:
    end, budget = position + size, MAX_ENTRIES * 4
    while position + 16 <= end and budget > 0:
        file.seek(position)
        magic, _, header_size, entries_size = struct.unpack("<IHHQ", file.read(16))
        if magic != _FATBIN_MAGIC or header_size < 16:
            return
        entry, position, found = position + header_size, position + header_size + entries_size, set()
        while entry + 48 <= min(position, end) and (budget := budget - 1) > 0:
            file.seek(entry)
            kind, entry_header, payload, number, flags = struct.unpack("<H2xIQ12xI8xQ", file.read(48))
            suffix = "".join(letter for bit, letter in _SUFFIX_FLAGS.items() if flags & bit)[:1]
            found.add(f"{'compute' if kind == 1 else 'sm'}_{number}{suffix}")
            entry += max(entry_header, 48) + payload
        if found:
            yield found
        position, budget = -(-position // 8) * 8, budget - 1


def _jax(installed: dict[str, str]) -> Build | None:
    plugins = {name: found[1] for name in installed if (found := re.fullmatch(r"jax_cuda(\d+)_(?:plugin|pjrt)", name))}
    release = installed.get("jaxlib") or next((installed[name] for name in plugins), None)
    if release is None:
        return None
    own = re.search(r"\+cuda(\d\d)", release)
    cuda = own[1] if own else max(plugins.values(), default=None)
    return Build("jax", release, cuda, cpu_only=cuda is None)


def _tensorflow(files: Files, installed: dict[str, str]) -> Build | None:
    release = next(
        (
            installed[name]
            for name in ("tensorflow", "tensorflow_gpu", "tensorflow_cpu", "tf_nightly")
            if name in installed
        ),
        None,
    )
    if release is None:
        return None
    info = _text(files, "tensorflow/python/platform/build_info.py")
    cuda = re.search(r"cuda_version['\"][,:] *['\"](\d+(?:\.\d+)?)", info)
    architectures = re.findall(r"['\"]((?:sm|compute)_\d{2,3}[af]?)['\"]", info)
    # In TensorFlow's spelling, compute_XY stands for the cubin as well.
    architectures += [name.replace("compute", "sm") for name in architectures]
    cpu_only = "tensorflow_cpu" in installed or bool(re.search(r"is_cuda_build['\"][,:] *False", info))
    return Build("tensorflow", release, cuda[1] if cuda else None, cpu_only, tuple(dict.fromkeys(architectures)))


def _cupy(name: str, release: str) -> Build | None:
    tag = re.fullmatch(r"cupy_cuda(\d{2,3})x?", name)
    return Build("cupy", release, toolkits.cuda_of_tag(tag[1])) if tag else None
