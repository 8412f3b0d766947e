"""Reads a file of bounded size as text, however an editor or a shell saved it."""

import codecs
import re
import sys
from pathlib import Path

from agent.model.problems import Problem

MAX_BYTES = 16 * 1024**2

# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Editors and web pages leave these behind unseen. The lookbehind keeps a long run of blanks linear.
_TRAILING_BLANKS = re.compile(r"(?<![ \t])[ \t]++$", re.MULTILINE)
_LOOKALIKES = {"\r\n": "\n", "\r": "\n", "\ufeff": "", "\u200b": "", "\xa0": " "}


class InputError(Exception):
    """Text that cannot be read at all, so that nothing in it can be judged."""

    def __init__(self, code: str, message: str, fix: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.problem = Problem("error", code, message, fix, line=line)


def read_text(path: Path | None) -> str:
    """The text of `path`, or of standard input for None."""
    try:
        if path is None:
            raw = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        else:
            with path.open("rb") as file:
                raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as cause:
        raise unreadable(cause) from cause
    if len(raw) > MAX_BYTES:
        raise InputError("too-large", "larger than 16 MiB", "keep the profiles in a file of their own")
    return decode(raw)


def unreadable(cause: Exception) -> InputError:
    if isinstance(cause, FileNotFoundError):
        return InputError("source-missing", "no such file or directory", "check the path")
    return InputError("source-unreadable", f"cannot be read: {getattr(cause, 'strerror', None) or cause}")


def decode(raw: bytes) -> str:
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    if encoding == "utf-8" and raw[:2].count(0) == 1:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    # Keys and values that matter are ASCII, so a legacy code page can spoil only comments.
    return raw.decode(encoding, errors="replace")


def tidy(text: str) -> str:
    """`text` without the invisible differences, and with every line still at its number."""
    for found, meant in _LOOKALIKES.items():
        text = text.replace(found, meant)
    return _TRAILING_BLANKS.sub("", text.rstrip("\x1a"))
