"""Reads the text of a settings file or a baseline."""

import re
from pathlib import Path

from fleetview_core.util.text import plain_typography
from fleetview_core.util.text_files import read_text

# A string or a comment as TOML has them, then a string between a word processor's quotes, then anything else.
_TOKEN = re.compile(
    r"""(\"\"\"(?:\\.|[^\\])*?\"\"\"|'''.*?'''|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#[^\r\n]*)"""
    r"|[“”]([^\n]*?)[“”](?=\s*(?:[,\]}#=.\r\n]|$))|[‘’]([^\n]*?)[‘’](?=\s*(?:[,\]}#=.\r\n]|$))|[^\"'#“”‘’]+",
    re.DOTALL,
)


def read_toml(path: Path, limit: int) -> str:
    """Earlier releases accepted curly quotes and special spaces around values. The values stay as they were written."""

    def plain(token: re.Match[str]) -> str:
        if token[2] is not None:
            return f'"{token[2]}"'
        return f"'{token[3]}'" if token[3] is not None else token[1] or plain_typography(token[0])

    return _TOKEN.sub(plain, re.sub(r"\r\n?", "\n", read_text(path, limit)))
