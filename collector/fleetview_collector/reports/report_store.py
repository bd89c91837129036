"""The scheduled reports that are kept, as plain files: `DATA/reports/SCHEDULE/TIME.EXTENSION`."""

import re
from datetime import UTC, datetime
from pathlib import Path

from fleetview_collector.reports.formats import EXTENSIONS
from fleetview_core import schemas
from fleetview_core.config.settings import ReportFormat
from fleetview_core.util import times
from fleetview_core.util.folders import write_atomically
from fleetview_core.util.times import Micros

_STAMP = "%Y-%m-%dT%H%M%SZ"
_FORMATS = {extension: form for form, extension in EXTENSIONS.items()}
_NAME = re.compile(rf"\d{{4}}-\d\d-\d\dT\d{{6}}Z\.({'|'.join(_FORMATS)})")


class ReportStore:
    def __init__(self, data: Path) -> None:
        self._folder = data / "reports"

    def add(self, schedule: str, at: Micros, form: ReportFormat, text: str, keep: int) -> None:
        folder = self._folder / schedule
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / f"{times.to_datetime(at):{_STAMP}}.{EXTENSIONS[form]}", text.encode())
        for old in self._files(schedule)[keep:]:
            old.unlink()

    def listing(self) -> list[schemas.KeptReport]:
        return [
            schemas.KeptReport(
                id=_id(path),
                schedule=path.parent.name,
                generated=times.to_iso(times.from_datetime(datetime.strptime(path.stem, _STAMP).replace(tzinfo=UTC))),
                format=_FORMATS[path.suffix[1:]],
                bytes=path.stat().st_size,
            )
            for path in self._files("*")
        ]

    def read(self, name: str) -> tuple[ReportFormat, str] | None:
        """By id; a schedule's name alone gives its latest."""
        path = next((path for path in self._files("*") if name in (_id(path), path.parent.name)), None)
        return (_FORMATS[path.suffix[1:]], path.read_bytes().decode(errors="replace")) if path else None

    def _files(self, schedule: str) -> list[Path]:
        """Newest first."""
        found = (path for path in self._folder.glob(f"{schedule}/*") if _NAME.fullmatch(path.name))
        return sorted(found, key=lambda path: path.name, reverse=True)


def _id(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"
