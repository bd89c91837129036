"""One GPU's whole history, on every host that it has been in."""

from rich.console import RenderableType

from fleetview_tui.render import history
from fleetview_tui.screens.base import PageScreen, Request


class GpuHistoryScreen(PageScreen):
    TITLE = "History"

    def __init__(self, gpu: str) -> None:
        super().__init__()
        self._gpu = gpu

    def page(self, request: Request) -> RenderableType:
        return history.gpu_history(request.client.gpu(self._gpu), everything=False)
