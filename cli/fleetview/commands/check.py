import shutil
import sys
import threading
from collections.abc import Sequence
from typing import Any

import click

from fleetview.support import deadline, options
from fleetview_agent.app.collect_once import collect_once
from fleetview_agent.app.user_python import PYTHON_SECONDS, run_tensor_test
from fleetview_agent.sources.cuda.checker import Target
from fleetview_analysis.oneshot import check
from fleetview_controller import outcome as formats
from fleetview_controller.outcome import CheckOutcome
from fleetview_controller.slurm import draining
from fleetview_controller.slurm.scontrol import Scontrol
from fleetview_core.catalog.xids import XidTable
from fleetview_core.model.cuda_evidence import CudaEvidence, Symptom
from fleetview_core.model.software import Survey
from fleetview_core.parsers.files import clean
from fleetview_core.parsers.paste import paste
from fleetview_core.parsers.paste.lines import Lines
from fleetview_core.util.errors import FleetviewError, first_line
from fleetview_core.util.text import printable

QUICK_SECONDS, ACTIVE_SECONDS = 3.5, 60
# Two looks and the calls to scontrol fit in the minute that Slurm allows.
SLURM_SECONDS = 15


class _SchedulersCommand(click.Command):
    """Whatever goes wrong is "unknown" in the caller's convention. Python's 1 or click's 2 could drain a fleet."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        style = _style_meant(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            _give_up(style, error.format_message())
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            why = str(error) if isinstance(error, FleetviewError) else f"{type(error).__name__}: {first_line(error)}"
            click.echo(f"Error: {printable(why)}", err=True)
            _give_up(ctx.params["style"] or ("slurm" if ctx.params["drain"] or ctx.params["dry_run"] else None), why)


def _style_meant(arguments: Sequence[str]) -> str | None:
    """Read loosely, since the command line is known to be wrong."""
    words = [word.rpartition("=")[2].lower() for word in arguments]
    named = next((word for word in words if word in formats.STYLES), None)
    return named or ("slurm" if {"--drain", "--dry-run"} & set(words) else None)


def _give_up(style: str | None, why: str) -> None:
    outcome = CheckOutcome.unknown(why)
    if style:
        click.echo(formats.line(style, outcome))
    sys.exit(formats.exit_code(style, outcome))


@click.command("check", cls=_SchedulersCommand)
@click.option("--active", is_flag=True, help="Also run a small kernel on each idle GPU.")
@click.option("--expect-gpus", type=click.IntRange(1), metavar="N", help="Fewer GPUs than this is critical.")
@click.option("--python", metavar="PATH", help="Also run a tensor operation and a matmul in this interpreter.")
@click.option(
    "--timeout",
    type=click.FloatRange(0.5, 3600),
    metavar="SECONDS",
    help=f"How long the driver may take.  [default: {QUICK_SECONDS}; {ACTIVE_SECONDS} with --active; "
    f"{SLURM_SECONDS} for Slurm]",
)
@click.option(
    "--start-timeout",
    type=click.FloatRange(0, 3600),
    metavar="SECONDS",
    help="How much longer the driver may take to start.  [default: 60; 0 with --timeout or --format]",
)
@click.option("--quiet", is_flag=True, help="Print the first line only.")
@click.option(
    "--format",
    "style",
    type=click.Choice(formats.STYLES, case_sensitive=False),
    help="One line and an exit code for Slurm, node-problem-detector or Nagios.",
)
@click.option("--drain", is_flag=True, help="Drain this Slurm node for a confirmed fault; resume it once healthy.")
@click.option("--dry-run", is_flag=True, help="Say what --drain would do, and change nothing.")
@click.option(
    "--max-drained",
    type=click.IntRange(0),
    default=draining.DEFAULT_CAP,
    show_default=True,
    metavar="N",
    help="The most nodes that fleetview may hold drained in the cluster.",
)
@click.option("--node", metavar="NAME", help="Slurm's name for this node.  [default: $SLURMD_NODENAME, else by host]")
@options.as_json
@options.config
def command(
    active: bool,
    expect_gpus: int | None,
    python: str | None,
    timeout: float | None,
    start_timeout: float | None,
    quiet: bool,
    style: str | None,
    drain: bool,
    dry_run: bool,
    max_drained: int,
    node: str | None,
    as_json: bool,
) -> None:
    """Can a job use this host's GPUs right now?

    It needs no collector and no root, and works inside a container. The exit code is 0 for healthy, 1 for a warning,
    2 for critical and 3 for unknown. With --format slurm it is 1 for a confirmed host or hardware fault, else 0; with
    --format npd, also 2 for unknown.

    \b
    fleetview check
    fleetview check --active --expect-gpus 8
    fleetview check --python .venv/bin/python
    fleetview check --format slurm --drain --dry-run
    """
    if drain or dry_run:
        if style not in (None, "slurm"):
            raise FleetviewError(f"--drain and --dry-run are for Slurm, and do not go with --format {style}.")
        style = "slurm"
    seconds = timeout or (SLURM_SECONDS if style == "slurm" else ACTIVE_SECONDS if active else QUICK_SECONDS)
    if start_timeout is None:
        # Whoever gives a timeout or a format has a deadline of their own to keep.
        start_timeout = 0 if timeout or style else options.settings().agent.start_timeout
    limit = start_timeout + seconds + max(1, seconds / 4) + (2 * PYTHON_SECONDS if python else 0)
    context = click.get_current_context()

    def look() -> CheckOutcome:
        with context.scope(cleanup=False):
            return _look(seconds, start_timeout, active, expect_gpus, python)

    with deadline.Guard() as guard:
        outcome = guard.run(look, limit) or CheckOutcome.late(limit)
        if style == "slurm" and outcome.disabling:
            outcome = (guard.run(look, limit) or CheckOutcome.late(limit)).confirming(outcome)
        step = draining.act(Scontrol(), node, outcome, max_drained, dry_run) if drain or dry_run else None
        _show(outcome, step, style, quiet, as_json)
        # In a Prolog, a failure would drain the node in spite of the dry run or the cap.
        sys.exit(0 if dry_run or (step and step["action"] == "capped") else formats.exit_code(style, outcome))


def _look(
    seconds: float, start_seconds: float, active: bool, expect_gpus: int | None, python: str | None
) -> CheckOutcome:
    settings = options.settings()
    if python and not shutil.which(python):
        raise FleetviewError(f"--python {python}: no such program.")
    table = XidTable(settings.xid, settings.sxid)
    waiting = f"Waiting up to {start_seconds:g} s for the driver and CUDA, which start slowly without persistence mode."
    progress = threading.Timer(QUICK_SECONDS - 1, click.echo, [waiting], {"err": True})
    progress.daemon = True
    if start_seconds:
        progress.start()
    try:
        survey, targets = collect_once(settings.agent, seconds, start_seconds, active)
        survey = check.with_hang_settled(survey, table)
    finally:
        progress.cancel()
    attempts = _exercise(targets, survey, python) if python else []
    kernels = [found.outcome for found in survey.cuda.results.values() if found.active]
    return CheckOutcome(
        check.judge(survey, table, expect_gpus, attempts),
        check.disabling(survey, table, expect_gpus),
        gpus=len(survey.facts.gpus),
        expected_gpus=expect_gpus or 0,
        kernels_passed=kernels.count("ok"),
        kernels_failed=kernels.count("failed"),
    )


def _show(
    outcome: CheckOutcome, step: draining.DrainResult | None, style: str | None, quiet: bool, as_json: bool
) -> None:
    if as_json:
        from fleetview.support import output

        output.show_json({**outcome.result, "drain": step} if step else outcome.result)
        return
    click.echo(formats.line(style, outcome))
    if step:
        click.echo(printable(step["message"]), err=step["action"] == "failed")
    if not (quiet or style):
        from fleetview.support import results

        results.show_details(outcome.result | {"notes": outcome.result["notes"][outcome.level == formats.OK :]})


def _exercise(targets: list[Target], survey: Survey, python: str) -> list[CudaEvidence]:
    """Once for each kind of GPU, on an idle one that the caller may use."""
    visible, indexes = survey.visible_devices, {gpu.id: str(gpu.index) for gpu in survey.facts.gpus}
    allowed = [
        target
        for target in targets
        if visible is None
        or any(
            name == indexes[target.id] or (len(name) > 4 and target.selector.startswith(name))
            for name in visible.split(",")
        )
    ]
    starts = [target for target in allowed if survey.cuda.results[target.id].stage not in ("mps", "timeout")]
    idle = {survey.capabilities.get(target.id): target for target in reversed(starts) if not target.in_use}
    if allowed and not idle:
        survey.unseen.append(f"{python}: no GPU is idle, in the default compute mode and free of MPS")
        return [CudaEvidence()]
    attempts = []
    for target in [*idle.values()] or (None,):
        printed = clean(run_tensor_test(python, target.selector if target else None)).strip()
        attempt = check.on_this_host(paste.evidence_of(Lines.of(printed)), survey, target.id if target else None)
        if "The matrix product is wrong" in printed:
            attempt.add(Symptom.WRONG_RESULT, "The matrix product is wrong")
        elif not attempt.has(Symptom.KERNEL_RAN):
            survey.unseen.append(f"{python} did not finish: {printed.rpartition(chr(10))[2][:200]}")
        attempts.append(attempt)
    return attempts
