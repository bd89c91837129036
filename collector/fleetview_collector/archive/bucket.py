"""An S3 prefix or a folder. A file is either there whole or not there, and every failure is one plain sentence."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterator
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError, NotFoundError
from obstore.store import LocalStore, S3Store

from fleetview_collector.archive.layout import Damaged
from fleetview_core.util.errors import FleetviewError
from fleetview_core.util.folders import sync

_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION, and what that key may do."


class Missing(FleetviewError):
    """The store answered, and has no such file."""


class Bucket:
    def __init__(self, url: str) -> None:
        """Touches nothing. `url` becomes one that means the same on any machine."""
        url = url.strip()
        scheme, is_url, rest = url.partition("://")
        self._folder: Path | None = None
        self._pinned: tuple[int, int] | None = None
        if is_url and scheme.lower() == "s3" and re.fullmatch(r"[\w.-]+(/[^?#]*)?", rest):
            self.url = f"s3://{rest.rstrip('/')}"
        elif _is_folder(url):
            path = unquote(rest.removeprefix("localhost")) if is_url else url
            self._folder = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100
            self.url = self._folder.as_uri()
        else:
            shown = re.sub(r"//[^/]*@", "//...@", url)[:200]
            raise FleetviewError(
                f"{shown!r} is not an archive's URL. Write s3://BUCKET/PREFIX or file:///FOLDER. An S3 server's own "
                "address goes in AWS_ENDPOINT_URL, and its keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )

    async def create(self) -> None:
        if self._folder:
            # Not its parents: they may be a mount that is not there yet.
            with self._explained(""), contextlib.suppress(FileNotFoundError):
                await asyncio.to_thread(self._folder.mkdir, exist_ok=True)

    async def pin(self) -> None:
        """If the folder is unmounted from now on, `put` fails, and does not write to the disk beneath."""
        if self._folder:
            with self._explained(""):
                self._pinned = await asyncio.to_thread(_identity, self._folder)

    async def get(self, path: str) -> bytes:
        with self._explained(path):
            return bytes(await (await (await self._opened()).get_async(path)).bytes_async())

    async def get_listed(self, path: str) -> bytes:
        """A file that a manifest names."""
        try:
            return await self.get(path)
        except Missing:
            raise Damaged(path, "it is missing") from None

    async def has(self, path: str) -> bool:
        with contextlib.suppress(Missing), self._explained(path):
            return bool(await (await self._opened()).head_async(path))
        return False

    async def put(self, path: str, content: bytes) -> None:
        with self._explained(""):
            await self._check_pin()
            # One request: a broken upload in parts would leave them behind, and be billed.
            await (await self._opened()).put_async(path, content, use_multipart=False)
            await self._check_pin(written=path)
            if self._folder:
                await asyncio.to_thread(self._make_durable, self._folder, path)

    async def delete(self, path: str) -> None:
        with contextlib.suppress(Missing), self._explained(path):
            await (await self._opened()).delete_async(path)

    async def paths(self, prefix: str) -> list[str]:
        with self._explained(""):
            return sorted(one["path"] for one in await (await self._opened()).list(prefix).collect_async())

    async def top_folders(self) -> list[str]:
        with self._explained(""):
            return list((await (await self._opened()).list_with_delimiter_async())["common_prefixes"])

    async def _check_pin(self, written: str = "") -> None:
        if self._folder and self._pinned and await asyncio.to_thread(_identity, self._folder) != self._pinned:
            if written:
                await self.delete(written)
            raise FleetviewError(f"The archive {self.url} went away during an update. Is it mounted?")

    async def _opened(self) -> LocalStore | S3Store:
        # Even a look at a network mount can hang.
        return vars(self).get("_store") or await asyncio.to_thread(lambda: self._store)

    @cached_property
    def _store(self) -> LocalStore | S3Store:
        if self._folder:
            if not self._folder.is_dir():
                raise FleetviewError(f"The archive {self.url} is not a folder here. Is it mounted?")
            return LocalStore(self._folder)
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        if endpoint and not re.match(r"https?://[^/\s]+(/\S*)?\Z", endpoint):
            raise FleetviewError("AWS_ENDPOINT_URL must be a URL, such as https://s3.example.org.")
        return S3Store.from_url(
            self.url,
            config={"endpoint": endpoint} if endpoint else None,
            client_options={
                "allow_http": endpoint.startswith("http://"),
                "connect_timeout": timedelta(seconds=5),
                "read_timeout": timedelta(seconds=60),
                "timeout": timedelta(minutes=10),
            },
            retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=20)},
        )

    @staticmethod
    def _make_durable(folder: Path, path: str) -> None:
        """Retention deletes the collector's copy on the strength of this one."""
        for step in (Path(path), *Path(path).parents):
            sync(folder / step)

    @contextlib.contextmanager
    def _explained(self, wanted: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if wanted and isinstance(error, FileNotFoundError | NotFoundError) and "NoSuchBucket" not in str(error):
                raise Missing(f"The archive {self.url} has no {wanted}.") from None
            raise FleetviewError(f"Cannot use the archive {self.url}: {_why(error)}") from None


def _is_folder(url: str) -> bool:
    if url.lower().startswith("file://"):
        return urlsplit(url).netloc in ("", "localhost")
    # Not a mistyped URL, such as s3:/gpus.
    return bool(url) and not re.match(r"[\w+.-]+:", url)


def _identity(folder: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        found = folder.stat()
        return found.st_dev, found.st_ino
    return None


def _why(error: Exception) -> str:
    """The library's own message runs to dozens of lines."""
    text = str(error)
    code = re.search(r"<Code>(\w+)</Code>", text)
    if "NoSuchBucket" in text:
        return "there is no such bucket."
    if "/latest/api/token" in text:
        return "no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    if re.search(r"\b40[13] (Unauthorized|Forbidden)", text):
        return f"access is denied{f' ({code[1]})' if code else ''}. {_CREDENTIALS}"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}."
    causes = re.findall(r'(?:message|error): "([^"]+)"|(TimedOut)', text)
    reason = code[1] if code else "".join(causes[-1]) if causes else text.partition("\n")[0][:300]
    server = re.search(r"https?://(?:[^/@\s]*@)?([^/\s]+)", text)
    return f"{reason.replace('TimedOut', 'timed out').rstrip('.')}{f' at {server[1]}' if server else ''}."
