"""Plain-text tables."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Names on the left, numbers on the right. A name with control characters is escaped."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def padded(column: int, text: str) -> str:
        space = " " * (widths[column] - cell_len(text))
        return space + text if column else text + space

    return "\n".join("  ".join(padded(*cell) for cell in enumerate(line)) for line in lines)


def _cell(value: object) -> str:
    text = f"{value:,}" if isinstance(value, int) else str(value)
    return text if text.isprintable() else repr(text)
