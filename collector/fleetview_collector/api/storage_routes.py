"""The routes that seal the store, and that copy it."""

import asyncio
import tarfile
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from fleetview_collector.api.routes import Route, Routes, post
from fleetview_collector.store import backups, upkeep
from fleetview_collector.store.store import Store
from fleetview_core.config.token_files import Role

_CHUNK_BYTES = 2**20
_END = bytes(2 * tarfile.BLOCKSIZE)


class StorageRoutes(Routes):
    def __init__(self, store: Store, seal: Callable[[], Awaitable[None]]) -> None:
        super().__init__(store)
        self._seal_everything = seal

    def table(self) -> list[Route]:
        return [post("/api/v1/seal", self._seal, Role.OPERATOR), post("/api/v1/backup", self._backup, Role.OPERATOR)]

    async def _seal(self, request: web.Request) -> web.Response:
        await self._seal_everything()
        return await self._answer(lambda cursor, _: upkeep.sealed_totals(cursor))

    async def _backup(self, request: web.Request) -> web.StreamResponse:
        with tempfile.TemporaryDirectory(dir=self._store.database.scratch) as temporary:
            data, folder = self._store.database.folder.resolve(), Path(temporary)
            paths = await self._read(lambda cursor, fleet: backups.gather(cursor, data, folder))
            response = web.StreamResponse(headers={"Content-Type": "application/x-tar"})
            response.enable_chunked_encoding()
            await response.prepare(request)
            for path in paths:
                entry = tarfile.TarInfo(str(path.relative_to(folder)))
                entry.size, entry.mtime, entry.mode = path.stat().st_size, int(path.stat().st_mtime), 0o600
                await response.write(entry.tobuf())
                with path.open("rb") as file:
                    while chunk := await asyncio.to_thread(file.read, _CHUNK_BYTES):
                        await response.write(chunk)
                await response.write(bytes(-entry.size % tarfile.BLOCKSIZE))
            await response.write_eof(_END)
            return response
