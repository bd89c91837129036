"""Runs an operator's SELECT in a child process, over the sealed files and a copy of the rest that it names.

DuckDB's own settings do not stop a query from writing files or exhausting memory, and no second process can open the
live file.
"""

import asyncio
import glob
import re
import sys
import tempfile
from pathlib import Path

import duckdb
import msgspec

from fleetview_collector.store.db.database import Database, quoted, transaction
from fleetview_collector.store.db.schema import READING_VIEWS, VIEWS, reading_tables
from fleetview_collector.store.samples import sealed
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.times import FOREVER

DEADLINE_SECONDS = 30
MAX_SQL_LENGTH = 100_000
AT_ONCE = 2


class Queries:
    def __init__(self, database: Database, deadline: float = DEADLINE_SECONDS) -> None:
        self._database, self._deadline = database, deadline
        self._turns = asyncio.Semaphore(AT_ONCE)
        self._scratch = database.scratch

    async def run(self, sql: str) -> bytes:
        """The result as JSON."""
        if len(sql) > MAX_SQL_LENGTH:
            raise FleetviewError(f"The query is longer than {MAX_SQL_LENGTH:,} characters.")
        async with self._turns:
            while True:
                with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                    request, files = await asyncio.to_thread(self._export, sql, Path(folder))
                    try:
                        return await self._run_child(msgspec.json.encode(request), folder)
                    except FleetviewError as error:
                        if _is_the_querys_fault(error) or not await asyncio.to_thread(sealed.set_aside_damaged, files):
                            raise

    def _export(self, sql: str, folder: Path) -> tuple[dict[str, object], list[sealed.File]]:
        """What the child needs. It reads sealed files where they are."""
        words = set(re.findall(r"\w+", sql.lower()))
        # Those not named go empty, for SHOW TABLES.
        copied = {view: (query, view in words) for view, query in VIEWS.items() if view not in READING_VIEWS}
        under = {view: (*reading_tables(kind), "device") for view, kind in READING_VIEWS.items()}
        copied |= {f"{view}.{table}": (f"FROM {table}", view in words) for view in under for table in under[view]}
        with self._database.cursor() as cursor:
            try:
                statements = cursor.extract_statements(sql)
            except duckdb.Error as error:
                raise FleetviewError(str(error)) from None
            if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
                raise FleetviewError(f"A query is exactly one SELECT. The views are: {', '.join(VIEWS)}.")
            # One transaction, so that the views agree.
            with transaction(cursor):
                found = {
                    view: sealed.files(cursor, 0, FOREVER, None, kind=kind) if view in words else []
                    for view, kind in READING_VIEWS.items()
                }
                for name, (query, is_named) in copied.items():
                    rows = f"FROM ({query}) {'' if is_named else 'LIMIT 0'}"
                    cursor.execute(f"COPY ({rows}) TO {quoted(folder / name)} (FORMAT parquet)")
        views = {name: f"FROM {sealed.parquet([folder / name])}" for name in copied}
        for view, kind in READING_VIEWS.items():
            below = ", ".join(f"{table} AS NOT MATERIALIZED ({views.pop(f'{view}.{table}')})" for table in under[view])
            views[view] = f"WITH {below}, every_reading AS {sealed.every_reading_of(kind, found[view])} {VIEWS[view]}"
        files = [file for own in found.values() for file in own]
        paths = [*(folder / name for name in copied), *(file.path for file in files)]
        allowed = [*map(str, paths), *(glob.escape(str(path)) for path in paths)]
        return {"sql": sql, "views": views, "paths": allowed}, files

    async def _run_child(self, request: bytes, folder: str) -> bytes:
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(
            sys.executable,
            "-P",
            "-m",
            "fleetview_collector.queries.sql.worker",
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            cwd=folder,
        )
        try:
            result, problem = await asyncio.wait_for(child.communicate(request), self._deadline)
        except TimeoutError:
            raise FleetviewError(
                f"The query ran past its limit of {self._deadline:g} s. Narrow it with WHERE."
            ) from None
        finally:
            if child.returncode is None:
                child.kill()
                await child.wait()
        if child.returncode == 0:
            return result
        explained = problem.decode(errors="replace").strip() if child.returncode == 2 else ""
        raise FleetviewError(explained or "The query ran out of memory, or crashed. Narrow it with WHERE.")


def _is_the_querys_fault(error: FleetviewError) -> bool:
    """Checking every file is slow, so an ordinary mistake does not set it off."""
    return str(error).startswith(
        ("Binder", "Catalog", "Parser", "Conversion", "Permission", "The query ran past", "The result")
    )
