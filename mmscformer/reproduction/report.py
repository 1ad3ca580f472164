"""Our figures beside the paper's, as data and as Markdown."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PAPER_RESULTS = Path(__file__).with_name("paper_results.json")
LEGEND = "Each cell is **ours** / the paper's / the difference."
_TITLES = {
    "classification": "ImageNet-1K",
    "robustness": "Robustness (lower mCE is better)",
    "dense": "Mask R-CNN on COCO, and Semantic FPN on ADE20K",
    "retrieval": "Visible-infrared retrieval with AGW",
    "dense_starter": "Dense prediction from the starter weights (the paper's is from ImageNet)",
    "retrieval_starter": "Retrieval from the starter weights (the paper's is from ImageNet)",
    "latency": "Backbone latency at 512x512 (the paper's is on a 2080 Ti, at an unstated batch)",
}


def empty_tables() -> dict[str, dict[str, dict[str, dict[str, Any]]]]:
    """A cell for each of the paper's figures, by table, row and column."""
    blank = {"ours": None, "difference": None, "source": None}
    return {
        table: {
            row: {name: {"paper": value, **blank, "departures": {}} for name, value in each.items()}
            for row, each in rows.items()
        }
        for table, rows in json.loads(PAPER_RESULTS.read_text("utf-8"))["tables"].items()
    }


@dataclass
class TableReport:
    """``str()`` of it is Markdown.

    Attributes:
        tables: By table, row and column, a cell of ``paper``, ``ours`` (None if not run),
            ``difference``, ``source`` and ``departures``.
        notes: What was found, but fills no cell.
    """

    tables: dict[str, dict[str, dict[str, dict[str, Any]]]] = field(default_factory=empty_tables)
    notes: list[str] = field(default_factory=list)

    def starter_table(self, table: str) -> str:
        """Add a copy of ``table`` for runs from the starter weights, and return its name."""
        self.tables.setdefault(f"{table}_starter", empty_tables()[table])
        return f"{table}_starter"

    def offer(
        self, place: tuple[str, str, str], value: float, source: str, departures: dict[str, str]
    ) -> None:
        """Fill a cell, unless a run that is as close to the recipe already has."""
        table, row, column = place
        if (cell := self.tables[table].get(row, {}).get(column)) is None:
            self.note(f"{source} has scores for {row} that the paper's tables have no cell for.")
            return
        if cell["ours"] is not None:
            is_closer = len(departures) < len(cell["departures"])
            kept, other = (source, cell["source"]) if is_closer else (cell["source"], source)
            self.note(f"{other} gives the same figures as {kept}, which is shown.")
            if not is_closer:
                return
        difference = round(value - cell["paper"], 2)
        cell.update(ours=round(value, 2), difference=difference, source=source)
        cell["departures"] = departures

    def offer_latency(
        self, merit: tuple[int, ...], times: dict[str, float], source: str, setting: str
    ) -> None:
        """Fill the latency column afresh, unless it holds times of as much merit."""
        if merit > getattr(self, "_latency_merit", ()):
            self._latency_merit = merit
            self.tables["latency"] = empty_tables()["latency"]
            for model, value in times.items():
                self.offer(("latency", model, "ms"), value, source, {"setting": setting})

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def __str__(self) -> str:
        lines = [LEGEND]
        footnotes: list[str] = []
        for table, rows in self.tables.items():
            columns = list(dict.fromkeys(name for cells in rows.values() for name in cells))
            lines += ["", f"## {_TITLES[table]}", "", f"| | {' | '.join(columns)} |"]
            lines.append("|---" * (len(columns) + 1) + "|")
            for row, cells in rows.items():
                texts = [_cell(cells[name], footnotes) if name in cells else "" for name in columns]
                lines.append(f"| {row} | {' | '.join(texts)} |")
        if footnotes:
            lines += ["", "## Departures from the recipe", ""]
            lines += [f"- †{n}: {_escaped(text)}" for n, text in enumerate(footnotes, 1)]
        if self.notes:
            lines += ["", "## Notes", "", *(f"- {_escaped(note)}" for note in self.notes)]
        return "\n".join(lines)


def _cell(cell: dict[str, Any], footnotes: list[str]) -> str:
    if cell["ours"] is None:
        return f"not run / {cell['paper']:.1f}"
    text = f"**{cell['ours']:.1f}** / {cell['paper']:.1f} / {cell['difference']:+.1f}"
    if not cell["departures"]:
        return text
    details = "; ".join(f"{part}: {how}" for part, how in cell["departures"].items())
    footnote = f"{cell['source']}. {details}."
    if footnote not in footnotes:
        footnotes.append(footnote)
    return f"{text} †{footnotes.index(footnote) + 1}"


def _escaped(text: str) -> str:
    """Users' paths must not turn into markup."""
    return re.sub(r"([\\`*\[\]<>|&]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))
