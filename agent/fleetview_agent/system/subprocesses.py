"""Runs work that may hang or crash in a child process, with a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

# A child stuck in the driver or on a dead mount survives SIGKILL. With this many left over, no other is started.
MAX_STUCK = 2


class NoAnswer(Exception):
    def __init__(self, reason: str, timed_out: bool = False, faulted: bool = False) -> None:
        super().__init__(reason)
        # Faulted: native code crashed, as against Python failing or someone killing it.
        self.timed_out, self.faulted = timed_out, faulted


class SubprocessRunner:
    """Runs a module that reads JSON on standard input and answers with one last line of JSON."""

    def __init__(self, module: str) -> None:
        self._command = [sys.executable, "-P", "-m", module]
        self._stuck: list[subprocess.Popen[bytes]] = []

    def run(self, request: object, timeout: float, environment: Mapping[str, str] | None = None) -> Any:
        self._stuck = [child for child in self._stuck if child.poll() is None]
        if len(self._stuck) >= MAX_STUCK:
            raise NoAnswer("earlier tries are still stuck", timed_out=True)
        pipe = subprocess.PIPE
        try:
            child = subprocess.Popen(
                self._command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True
            )
        except OSError as error:
            raise NoAnswer(f"cannot start a process: {error.strerror}") from None
        try:
            output, stderr = child.communicate(msgspec.json.encode(request), timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            for stream in filter(None, (child.stdout, child.stderr)):
                stream.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
            self._stuck.append(child)
            raise NoAnswer(f"no answer within {timeout:.3g} s", timed_out=True) from None
        try:
            return msgspec.json.decode(output.strip().rpartition(b"\n")[2])
        except msgspec.DecodeError:
            last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2][:200]
            faulted = -child.returncode in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT)
            reason = f"it crashed ({last_line or f'exit status {child.returncode}'})"
            raise NoAnswer(reason, faulted=faulted) from None
