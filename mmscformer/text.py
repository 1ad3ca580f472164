"""Text for users: class names, short lists and tables."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_STRAY_ENDS = re.compile(r"^[\s,\ufeff\u200b]+|(?<![\s,\ufeff\u200b])[\s,\ufeff\u200b]+$")


def normalize_name(name: object) -> str:
    """Without stray spaces, line ends or commas around it, and with its accents in one form."""
    text = unicodedata.normalize("NFC", str(name))
    return _STRAY_ENDS.sub("", text) or text.strip()  # An OCR set may have the class ",".


def format_list(names: Iterable[str], limit: int = 3) -> str:
    """The first few names, and how many more there are, for a message."""
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) or "none") + more


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Names on the left, numbers on the right. A name with control characters is escaped."""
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
