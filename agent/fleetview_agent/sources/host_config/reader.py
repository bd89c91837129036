"""One look at the whole set-up."""

import contextlib
from collections.abc import Callable

from fleetview_agent.sources.host_config import kernel, next_kernel, stack
from fleetview_agent.system.files import Files
from fleetview_agent.system.host import HostFiles


class HostConfigReader:
    def __init__(self, host: HostFiles) -> None:
        self._host, self._files = host, Files(host.root)

    def read(self) -> dict[str, str]:
        """What is not installed is "none". What cannot be read is left out."""
        sources: tuple[Callable[[Files], dict[str, str]], ...] = (
            kernel.command_line,
            kernel.module,
            self._iommu,
            next_kernel.next_kernel,
            stack.versions,
            stack.engine_settings,
        )
        found: dict[str, str] = {}
        for source in sources:
            with contextlib.suppress(OSError):
                found |= source(self._files)
        return found

    def _iommu(self, files: Files) -> dict[str, str]:
        return kernel.iommu(files, self._host.bus.gpus())
