"""Keys that arrive in a burst, as over a lagging link, are handled one at a time."""

import asyncio
import contextlib

from textual import events
from textual.app import App
from textual.command import CommandPalette
from textual.message_pump import MessagePump

_LONGEST_WAIT_SECONDS = 0.5


class OrderedKeys(App[None]):
    """Textual routes each key as it arrives, so those typed after `/` would still be taken for commands."""

    def __init__(self) -> None:
        super().__init__()
        self._waiting_keys: asyncio.Queue[events.Key] = asyncio.Queue()

    def on_load(self) -> None:
        self.run_worker(self._feed_keys())

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key) and not event.is_forwarded and event.key != "ctrl+c":
            self._waiting_keys.put_nowait(event)
        else:
            await super().on_event(event)

    async def _feed_keys(self) -> None:
        while True:
            key = await self._waiting_keys.get()
            # The palette's list crashes on these until it has been laid out.
            if not (isinstance(self.screen, CommandPalette) and key.key in ("pageup", "pagedown")):
                await super().on_event(key)
            # Once for the key on its way up, and once for what it set off.
            for _ in range(2):
                for node in (self.focused or self.screen).ancestors_with_self:
                    await _drained(node)


async def _drained(node: MessagePump) -> None:
    reached = asyncio.Event()
    if node.call_later(reached.set):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_WAIT_SECONDS):
                await reached.wait()
