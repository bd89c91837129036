"""The confined process that runs one query: a request on standard input, JSON or a problem out."""

import re
import resource
import sys
from datetime import timedelta
from typing import Any

import duckdb
import msgspec

MAX_ROWS = 1_000_000
MAX_RESULT_BYTES = 256 * 2**20
MAX_MEMORY_BYTES = 2 * 2**30


def run(sql: str, views: dict[str, str], paths: list[str]) -> bytes:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "memory_limit": "1GB",
            "temp_directory": "",
            "threads": 2,
        }
    )
    connection.execute("SET TimeZone = 'UTC'")
    for view, query in views.items():
        connection.execute(f"CREATE VIEW {view} AS {query}")
    connection.execute("SET allowed_paths = ?", [paths])
    connection.execute("SET enable_external_access = false")
    connection.execute("SET lock_configuration = true")
    try:
        connection.execute(sql)
    except duckdb.CatalogException as error:
        # Its own hint may name one of its system tables.
        if missing := re.match(r"Catalog Error: Table with name .* does not exist", str(error)):
            raise ValueError(f"{missing[0]}. The views are: {', '.join(sorted(views))}.") from None
        raise
    columns = _distinct([column[0] for column in connection.description])
    encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
    parts: list[bytes] = []
    rows = size = 0
    while batch := connection.fetchmany(2048):
        parts.append(encoder.encode([dict(zip(columns, map(_plain, row), strict=True)) for row in batch])[1:-1])
        rows, size = rows + len(batch), size + len(parts[-1])
        if rows > MAX_ROWS or size > MAX_RESULT_BYTES:
            raise OverflowError(f"The result is over {MAX_ROWS:,} rows or {MAX_RESULT_BYTES >> 20} MiB. Add a LIMIT.")
    return b'{"columns":%b,"rows":[%b]}' % (encoder.encode(columns), b",".join(parts))


def _plain(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else value


def _distinct(names: list[str]) -> list[str]:
    """A JSON object cannot hold one name twice."""
    return [f"{name}_{seen}" if (seen := names[:position].count(name)) else name for position, name in enumerate(names)]


def main() -> int:
    request = msgspec.json.decode(sys.stdin.buffer.read())
    for limit, value in (
        (resource.RLIMIT_DATA, MAX_MEMORY_BYTES),
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))
    try:
        sys.stdout.buffer.write(run(**request))
    except (duckdb.Error, OverflowError, TypeError, ValueError) as error:
        print(str(error)[:2000], file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
