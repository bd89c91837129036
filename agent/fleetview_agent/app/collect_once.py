"""Reads every source once, for `fleetview check`. It keeps no state and needs no privilege."""

import contextlib
import os
import select
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from fleetview_agent.sources import software
from fleetview_agent.sources.containers.watcher import ContainerWatcher
from fleetview_agent.sources.cuda.checker import CudaChecker, Target
from fleetview_agent.sources.environments.watcher import EnvironmentWatcher
from fleetview_agent.sources.events import EventMerger
from fleetview_agent.sources.kernel_log.kmsg import KernelLog
from fleetview_agent.sources.nvml.inventory import Observations
from fleetview_agent.sources.nvml.supervisor import Message, Supervisor, slow_start
from fleetview_agent.system.host import HostFiles, in_slurm_job
from fleetview_agent.system.processes import WorkloadResolver
from fleetview_core.catalog.metrics import HOST
from fleetview_core.catalog.nvml_codes import DriverState, NvmlError
from fleetview_core.config.settings import AgentSettings
from fleetview_core.model.facts import HostFacts, Reading, Snapshot, Topic
from fleetview_core.model.software import CudaReport, Survey, body_of
from fleetview_core.util import times
from fleetview_core.util.errors import FleetviewError

PYTHON_SECONDS = 120


@dataclass
class Surveyor:
    settings: AgentSettings
    targets: list[Target] = field(default_factory=list)

    def survey(self, seconds: float, start_seconds: float, active: bool) -> Survey:
        """The driver and CUDA may take `start_seconds` longer to start than the `seconds` that the rest gets."""
        deadline, host = time.monotonic() + seconds + start_seconds, HostFiles(Path(self.settings.host_root))
        facts = HostFacts(self.settings.host or socket.gethostname())
        found = Survey(facts, host.in_container, host.device_error(), in_job=in_slurm_job())
        on_the_bus = [address for address in host.bus.gpus() if address not in self.settings.ignore_gpus]
        found.visible_devices, found.gpus_on_the_bus = os.environ.get("CUDA_VISIBLE_DEVICES"), len(on_the_bus)
        # A worker that is stuck in the driver cannot be killed, and the caller would wait while it held the pipe.
        driver = Supervisor(host, seconds, seconds, seconds + start_seconds, stderr=subprocess.DEVNULL)
        # Held open to the end: without persistence mode, the probe would else initialise every GPU again.
        with contextlib.closing(driver):
            driver.request(time.monotonic())
            found.unseen += _read_kernel_log(self.settings, host, facts, time.monotonic() + seconds / 2)
            answer = _await_answer(driver, deadline)
            found.driver_state, found.driver_detail, found.driver_code = driver.state, driver.detail, answer.get("code")
            # Cut short, a reading shows a hang only if it had most of its time.
            if driver.deadline is not None and (driver.is_starting or driver.deadline - deadline > seconds / 2):
                found.driver_state, found.driver_detail = DriverState.UNOBSERVABLE, slow_start(seconds + start_seconds)
                found.driver_is_late = True
            elif driver.deadline is not None:
                found.driver_state = DriverState.HUNG
            elif driver.state == DriverState.OK and (lost := host.lost_devices()):
                found.driver_state, found.driver_detail = DriverState.UNOBSERVABLE, f"no access to {', '.join(lost)}"
            at, observations = times.now(), Observations(None, WorkloadResolver(host))
            facts.readings.append(Reading(HOST, at, {"driver_state": int(found.driver_state)}))
            if found.driver_state == DriverState.OK:
                gpus, compared = answer["gpus"], not found.in_container and host.is_given_every_gpu()
                found.driver, found.capabilities = answer["config"].get("driver.version"), software.capabilities(gpus)
                self._read_software(found, host, gpus, seconds, deadline, active, at)
                wanted = [address for address in on_the_bus if compared and address not in answer["excluded"]]
                observations.add_reading(gpus, at, facts, wanted)
            elif found.driver_state == DriverState.NOT_LOADED:
                observations.add_bare_gpus(on_the_bus, at, facts)
                # With the bus out of sight, an installed driver is the only hint that there should be a GPU.
                is_sure = host.bus.is_visible or found.driver_code == NvmlError.LIBRARY_NOT_FOUND
                found.has_no_gpu = is_sure and not host.has_nvidia_gpu()
        return found

    def exercise(self, python: str, gpu: str | None) -> str:
        """What a tensor operation prints in that interpreter, run as the caller. None picks no GPU for it."""
        # Both take most of a GPU's memory unless told not to.
        environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        environment |= {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        script = (Path(__file__).parents[1] / "sources/environments/tensor_test.py").read_text()
        try:
            done = subprocess.run(
                [python, "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                timeout=PYTHON_SECONDS,
            )
        except OSError as error:
            raise FleetviewError(f"Cannot run {python}: {error.strerror}.") from None
        except subprocess.TimeoutExpired as late:
            return f"{(late.stdout or b'').decode(errors='replace')}\nNo answer within {PYTHON_SECONDS} s"
        return done.stdout.decode(errors="replace") + (
            f"\nKilled by signal {-done.returncode}" if done.returncode < 0 else ""
        )

    def _read_software(
        self,
        found: Survey,
        host: HostFiles,
        gpus: software.RawGpus,
        seconds: float,
        deadline: float,
        active: bool,
        at: int,
    ) -> None:
        self.targets, left = Target.all_of(gpus), max(0.5, deadline - time.monotonic())
        # The time for starting is the driver's alone.
        share = min(left, seconds)
        found.selectors = [name for target in self.targets for name in (target.id, *target.mig_instances)]
        reader = EnvironmentWatcher(
            host, self.settings.environments, timeout=share / 2, deadline=time.monotonic() + share
        )
        with ThreadPoolExecutor(2) as pool:
            containers = pool.submit(ContainerWatcher(host, None).read, software.gpu_by_minor(gpus))
            environments = pool.submit(reader.read, software.gpus_by_pid(gpus))
            found.cuda = CudaChecker(host).check(self.targets, left, active, deadline) if self.targets else CudaReport()
        slow = {gpu: result for gpu, result in found.cuda.results.items() if result.stage == "timeout"}
        # Starting CUDA on a large host can take longer than a quick check allows.
        found.cuda.results |= {gpu: replace(result, outcome="inconclusive") for gpu, result in slow.items()}
        software.add_cuda_results(gpus, found.cuda)
        used = replace(environments.result(), driver=found.driver, capabilities=found.capabilities)
        reports = {Topic.CUDA: found.cuda, Topic.CONTAINERS: containers.result(), Topic.ENVIRONMENTS: used}
        found.facts.snapshots += [Snapshot(topic, HOST, at, body_of(report)) for topic, report in reports.items()]  # type: ignore[arg-type]
        states = {"Containers": software.state_of_containers(containers.result()), "Environments": reader.state}
        found.unseen += [f"{name}: {state.partition(': ')[2]}" for name, state in states.items() if state != "ok"]
        found.unseen += [f"Environment {one.path}: {one.problem}" for one in used.environments if one.problem]


def _await_answer(driver: Supervisor, deadline: float) -> Message:
    """Nothing, if the worker has crashed or the time has run out. Only the latter leaves `driver.deadline` set."""
    while (descriptor := driver.fileno()) is not None and driver.deadline is not None:
        if not select.select([descriptor], [], [], max(0, min(deadline, driver.deadline) - time.monotonic()))[0]:
            break
        for message in driver.receive(time.monotonic()):
            if message["type"] in ("reading", "failed"):
                return message
    return {}


def _read_kernel_log(settings: AgentSettings, host: HostFiles, facts: HostFacts, deadline: float) -> list[str]:
    log, folder = KernelLog(Path(settings.kernel_log), None, "", host.boot_time()), EventMerger()
    log.open()
    while log.has_more and time.monotonic() < deadline:
        for line in log.read():
            if line.message.pci not in settings.ignore_gpus:
                folder.add_kernel_line(line, 0)
    facts.events += folder.take(0, everything=True)
    problem = "too long to read in time" if log.has_more else log.state
    return [] if problem == "ok" else [f"Xid errors: the kernel log is {problem}"]
