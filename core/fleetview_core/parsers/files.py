"""Turns a file, however it was compressed, saved or pasted, into clean text."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fleetview_core.parsers import unpacking
from fleetview_core.util.errors import FleetviewError, NotForImport

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_CONTAINERS = {
    b"PK\x03\x04": "a spreadsheet or an Office document: save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office document: save it as CSV or text",
    b"7z\xbc\xaf": "a 7-Zip archive: unpack it",
    b"Rar!": "a RAR archive: unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it with unzstd",
    b"LPKSHHRH": "a binary journal: export it with `journalctl -k -o short-iso --file FILE`",
    b"%PDF": "a PDF: save its text",
}
_TERMINAL_CODES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([A-Z])")
_TYPOGRAPHY = {
    **dict.fromkeys("\u00a0\u2007\u2009\u202f", " "),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2010\u2011\u2212", "-"),
    **dict.fromkeys("\x00\x1a\u200b\u200e\u200f\u2060\ufeff", ""),
}


# A string or a comment as TOML has them, and then a string between the quotes that a word processor makes.
_TOML_TOKEN = re.compile(
    r"""(\"\"\"(?:\\.|[^\\])*?\"\"\"|'''.*?'''|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\r\n]*)"""
    r"|[“”]([^\n]*?)[“”](?=\s*(?:[,\]}#=.\r\n]|$))|[‘’]([^\n]*?)[‘’](?=\s*(?:[,\]}#=.\r\n]|$))|[^\"'#“”‘’]+",
    re.DOTALL,
)


@contextlib.contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise FleetviewError(f"cannot read it: {error.strerror}.") from None


def read_exactly(path: Path, limit: int) -> str:
    """For secrets, in which every character counts."""
    with opened(path) as file:
        return decode(unpacking.read_bounded(file, limit)).removeprefix("\ufeff")


def read_toml(path: Path, limit: int) -> str:
    """What stands between the values is cleaned like a paste. The values stay as they were written."""

    def mended(token: re.Match[str]) -> str:
        if token[1]:
            return token[1]
        return f'"{token[2]}"' if token[2] is not None else f"'{token[3]}'" if token[3] is not None else clean(token[0])

    return _TOML_TOKEN.sub(mended, read_exactly(path, limit))


def read_text(path: Path, limit: int) -> str:
    with opened(path) as file:
        return read_stream(file, limit)


def read_stream(stream: IO[bytes], limit: int) -> str:
    """Of an archive: all its text files, one after another."""
    members, texts = unpacking.members(stream, limit), []
    for member in members:
        try:
            texts.append(text_of(member))
        except FleetviewError:
            if len(members) == 1:
                raise
    if not texts:
        raise FleetviewError("it holds no text files.")
    return "\n\n".join(texts)


def text_of(member: unpacking.ArchiveMember) -> str:
    return clean(decode(member.content))


def decode(content: bytes) -> str:
    for signature, advice in _OTHER_CONTAINERS.items():
        if content.startswith(signature):
            raise NotForImport(f"it is {advice}.")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if content.startswith(mark):
            return content.decode(encoding, "replace")
    head = content[:4096]
    even_nuls, odd_nuls = head[0::2].count(0), head[1::2].count(0)
    if max(even_nuls, odd_nuls) > len(head) * 0.4 and min(even_nuls, odd_nuls) < len(head) * 0.05:
        return content.decode("utf-16-le" if odd_nuls > even_nuls else "utf-16-be", "replace")
    if len(re.findall(rb"[\x01-\x06\x0e-\x19]", head)) > len(head) * 0.02:
        raise NotForImport("it is binary data, not text.")
    try:
        return content.decode()
    except UnicodeDecodeError:
        # Logs mix encodings, so one stray byte must not change how the other lines read.
        return "".join(map(_decode_line, content.splitlines(keepends=True)))


def clean(text: str) -> str:
    """Unix line ends, no colour codes, and the plain forms of what editors and chat programs prettify."""
    if "\r" in text:
        text = re.sub(r"\r(?<!\r\r)\r*+\n", "\n", text).replace("\r", "\n")
    if "\x1b" in text:
        text = _TERMINAL_CODES.sub("", text)
    for fancy, plain in _TYPOGRAPHY.items():
        if fancy in text:
            text = text.replace(fancy, plain)
    return text


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", "replace")
