"""Text for users: class names, short lists and tables."""

import io
import re
import shlex
import subprocess
import sys
import unicodedata
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_SPACES = re.compile(r"[^\S\r\n]+")


def normalize_name(name: object) -> str:
    """Return the name in Unicode NFC, with plain single spaces, and none or commas at its ends."""
    visible = _INVISIBLE.sub("", str(name))
    text = _SPACES.sub(" ", unicodedata.normalize("NFC", visible))
    return text.strip(" ,\r\n") or text.strip()  # An OCR dataset may have the class ",".


def format_list(names: Iterable[str], limit: int = 3) -> str:
    """Return the first few names and a count of the rest, for use in a message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) or "none") + more


def shell_command(words: Iterable[object]) -> str:
    """Return the words quoted for this system's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([str(word) for word in words])


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table with names aligned left and numbers right. Control characters are escaped."""
    table = Table(box=None, pad_edge=False)
    for column, title in enumerate(header):
        table.add_column(Text(_cell(title)), justify="right" if column else "left")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None, force_jupyter=False).print(table)
    return output.getvalue().rstrip("\n")


def _cell(value: object) -> str:
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return text if text.isprintable() else repr(text)
