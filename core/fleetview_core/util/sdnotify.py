"""Tells systemd that the program is ready, and that it is still alive."""

import contextlib
import os
import socket


class ServiceManager:
    def __init__(self) -> None:
        # Taken out of the environment, so that child processes do not notify systemd too.
        address, watchdog = os.environ.pop("NOTIFY_SOCKET", ""), os.environ.pop("WATCHDOG_USEC", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        # How often `alive` must be called.
        self.seconds = int(watchdog) / 3e6 if watchdog.isdigit() and int(watchdog) else 3600.0

    def ready(self) -> None:
        self._send("READY=1")

    def alive(self) -> None:
        self._send("WATCHDOG=1")

    def show(self, text: str) -> None:
        """A line for `systemctl status`."""
        self._send(f"STATUS={' '.join(text.split())}")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, state: str) -> None:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
                link.sendto(state.encode(), socket.MSG_DONTWAIT, self._address)
