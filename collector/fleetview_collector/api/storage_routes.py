"""The routes that seal the store, and that copy it."""

import asyncio
import tarfile
import tempfile
from pathlib import Path

from aiohttp import web

from fleetview_collector.api.http import json_response
from fleetview_collector.api.routes import Routes
from fleetview_collector.app.housekeeping import Housekeeper
from fleetview_collector.app.pipeline import Pipeline
from fleetview_collector.store import backups
from fleetview_collector.store.db.database import Database

_CHUNK_BYTES = 2**20
_END = bytes(2 * tarfile.BLOCKSIZE)


class StorageRoutes(Routes):
    def __init__(self, database: Database, pipeline: Pipeline, housekeeper: Housekeeper) -> None:
        super().__init__(database, pipeline)
        self._housekeeper = housekeeper

    def table(self) -> list[web.RouteDef]:
        return [web.post("/api/v1/seal", self._seal), web.post("/api/v1/backup", self._backup)]

    async def _seal(self, request: web.Request) -> web.Response:
        await self._housekeeper.round(seal_everything=True)
        totals = "SELECT count(*), coalesce(sum(readings), 0), coalesce(sum(bytes), 0) FROM sealed_file WHERE raw"
        (found,) = await self._read(lambda cursor: cursor.execute(totals).fetchall())
        return json_response(dict(zip(("files", "readings", "bytes"), found, strict=True)))

    async def _backup(self, request: web.Request) -> web.StreamResponse:
        with tempfile.TemporaryDirectory(dir=self._database.scratch) as temporary:
            data, folder = self._database.folder.resolve(), Path(temporary)
            paths = await self._read(lambda cursor: backups.gather(cursor, data, folder))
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
