"""A program on a pseudo-terminal, and when it draws what."""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


class Terminal:
    def __init__(self, command, environment, columns=160, rows=48):
        self._screen, terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        environment = {name: value for name, value in environment.items() if name != "COLUMNS"}
        self.started, self._cpu_at_start = time.monotonic(), 0
        self.process = subprocess.Popen(
            command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment | {"TERM": "xterm-256color"}
        )

    def press(self, keys):
        self.started, self._cpu_at_start = time.monotonic(), self._cpu_seconds()
        os.write(self._screen, keys.encode())

    def seconds_until(self, *phrases):
        """From the start or the last key until each phrase has been drawn, in turn.

        `cpu_until` then has the same in the CPU time of the main thread, which a busy machine changes less.
        """
        drawn, seconds, self.cpu_until = b"", [], []
        for phrase in phrases:
            while phrase.encode() not in drawn:
                assert time.monotonic() - self.started < 60, (phrase, drawn[-3000:])
                if select.select([self._screen], [], [], 1)[0]:
                    drawn += os.read(self._screen, 2**20)
            seconds.append(time.monotonic() - self.started)
            self.cpu_until.append(self._cpu_seconds() - self._cpu_at_start)
        return seconds

    def _cpu_seconds(self):
        return int(Path(f"/proc/{self.process.pid}/schedstat").read_text().split()[0]) / 1e9

    def watch(self, seconds):
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([self._screen], [], [], left)[0]:
                os.read(self._screen, 2**20)

    def watch_during(self, call):
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(call)
            while not done.done():
                self.watch(0.1)
        return done.result()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self.press("\x03")
            while self.process.poll() is None and time.monotonic() - self.started < 20:
                self.watch(0.1)
        self.process.kill()
