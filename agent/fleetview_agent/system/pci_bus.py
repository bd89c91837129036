"""NVIDIA's devices as the kernel lists them, with or without a driver."""

import contextlib
from pathlib import Path

_NVIDIA = "0x10de"
_DISPLAY_CONTROLLER, _SWITCH = "0x03", "0x0680"
_FOR_VIRTUAL_MACHINES = ("vfio", "pci-stub", "pciback")


class PciBus:
    def __init__(self, root: Path) -> None:
        self._folder = root / "sys/bus/pci/devices"
        # By address: the class of an NVIDIA device, else "". A server has hundreds, so each is read once.
        self._classes: dict[str, str] = {}

    @property
    def is_visible(self) -> bool:
        return self._folder.is_dir()

    def gpus(self) -> list[str]:
        return self._of_class(_DISPLAY_CONTROLLER)

    def switches(self) -> list[str]:
        return self._of_class(_SWITCH)

    def _of_class(self, prefix: str) -> list[str]:
        """Addresses, without virtual functions and the devices that are handed to virtual machines."""
        names: list[str] = []
        with contextlib.suppress(OSError):
            names = sorted(device.name for device in self._folder.iterdir())
        known = self._classes
        classes = {name: known[name] if name in known else self._class_of(name) for name in names}
        self._classes = {name: kind for name, kind in classes.items() if kind is not None}
        return [name for name, kind in classes.items() if kind and kind.startswith(prefix) and self._is_ours(name)]

    def _class_of(self, name: str) -> str | None:
        """None for a device that is just coming or going."""
        try:
            vendor, kind = ((self._folder / name / file).read_text().strip() for file in ("vendor", "class"))
        except OSError:
            return None
        return kind if vendor == _NVIDIA else ""

    def _is_ours(self, name: str) -> bool:
        device = self._folder / name
        driver = (device / "driver").resolve().name
        is_function = (device / "physfn").is_symlink() or (device / "physfn").exists()
        return not (is_function or any(word in driver for word in _FOR_VIRTUAL_MACHINES))
