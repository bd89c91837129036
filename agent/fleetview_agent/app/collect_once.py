"""Reads the sources once, for `fleetview check`. It keeps no state and needs no privilege."""

import contextlib
import os
import time

from msgspec.structs import replace

from fleetview_agent.sources.context import CheckLimits, Context
from fleetview_agent.sources.cuda.checker import Target
from fleetview_agent.sources.registry import SOURCES
from fleetview_agent.system.host import in_slurm_job
from fleetview_core.config.settings import AgentSettings
from fleetview_core.model.software import HostCheck


def collect_once(
    settings: AgentSettings, seconds: float, start_seconds: float, active: bool
) -> tuple[HostCheck, list[Target]]:
    """The driver and CUDA may take `start_seconds` longer to start than the `seconds` that the rest gets."""
    limits = CheckLimits(seconds, time.monotonic() + seconds + start_seconds, active)
    context = Context(replace(settings, driver_timeout=seconds, start_timeout=seconds + start_seconds), limits)
    result = HostCheck(context.facts.pending, context.host.in_container, context.host.device_error(), in_slurm_job())
    result.visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    sources = [source(context) for source in SOURCES if source.in_check]
    with contextlib.ExitStack() as stack:
        for source in sources:
            stack.callback(source.close)
            source.start_once()
        for source in sources:
            source.finish_once(limits, result)
    return result, Target.all_of(context.listing.gpus)
