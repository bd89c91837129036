"""The names in a data folder."""

import itertools
from pathlib import Path

FILE_NAME = "fleetview.duckdb"
WAL_NAME = f"{FILE_NAME}.wal"
# Which host and GPU each key in the sealed files stands for.
INVENTORY = "sealed/inventory.json.gz"
# Sealed files that the database does not know, and what a rebuild has taken the place of.
UNKNOWN, REPLACED = "unknown", "replaced"


def sealed_files(data: Path) -> list[Path]:
    return sorted(path for folder in ("sealed", UNKNOWN) for path in data.glob(f"{folder}/*/*.parquet"))


def move(path: Path, target: Path) -> None:
    """Never over another file."""
    target.parent.mkdir(parents=True, exist_ok=True)
    names = (target.with_name(f"{number}-" * bool(number) + target.name) for number in itertools.count())
    path.rename(next(name for name in names if not name.exists()))
