"""The benchmark's results, as data, a table and a plot."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..backbones.registered import BACKBONES
from ..data.drawing import SIGNATURE
from ..text import format_table
from .benchmark_models import PAPER_PEERS

Row = dict[str, Any]
# For each column's title: its key in a row, its divisor and its format.
_COLUMNS = {
    "M params": ("parameters", 1e6, ".1f"),
    "GMACs": ("macs", 1e9, ".2f"),
    "nodes": ("nodes", 1, ".0f"),
    "ms": ("latency_ms", 1, ".1f"),
    "quartiles": ("latency_quartiles_ms", 1, ".1f"),
    "floor ms": ("floor_ms", 1, ".1f"),
    "/ floor": ("over_floor", 1, ".2f"),
    "/ best peer": ("over_fastest_peer", 1, ".2f"),
    "images/s": ("pictures_per_s", 1, ".1f"),
    "peak MB": ("latency_memory_mb", 1, ".0f"),
    "train ms": ("training_ms", 1, ".0f"),
    "train quartiles": ("training_quartiles_ms", 1, ".0f"),
    "train MB": ("training_memory_mb", 1, ".0f"),
}
_FASTEST_PATH_KEYS = (
    *("model", "runtime", "size", "batch", "dtype", "parameters", "macs", "nodes"),
    *("latency_ms", "latency_quartiles_ms", "floor_ms", "over_floor"),
)
_OUR_COLOUR, _PEER_COLOUR = "#d1495b", "#7f8c99"


def _input_label(row: Row) -> str:
    height, width = row["size"]
    return f"{height}x{width}, batch {row['batch']}, {row['dtype']}"


def _setting_label(row: Row) -> str:
    return f"{_input_label(row)}, {row['runtime']}"


def _compare_with_peers(rows: list[Row]) -> None:
    times = {row["model"]: row["latency_ms"] for row in rows if "latency_ms" in row}
    for row in rows:
        _, peers = PAPER_PEERS.get(row["model"], (0, ()))
        if peers and all(name in times for name in (row["model"], *peers)):
            row["over_fastest_peer"] = row["latency_ms"] / min(times[p] for p in peers)


def _table(rows: list[Row], labels: tuple[str, ...] = ("model",)) -> str:
    def cell(row: Row, key: str, divisor: float, spec: str) -> str:
        values = row.get(key, [])
        return " to ".join(f"{value / divisor:{spec}}" for value in np.atleast_1d(values))

    shown = {title: c for title, c in _COLUMNS.items() if any(c[0] in row for row in rows)}
    lines = [
        [*(row[key] for key in labels), *(cell(row, *c) for c in shown.values())] for row in rows
    ]
    return format_table([*labels, *shown], lines)


@dataclass
class BenchmarkReport:
    """The benchmark's results. ``str()`` formats them as tables.

    Each row is one model in one setting. A measurement that failed is missing from its row.
    """

    device: str
    torch: str
    with_cp: bool = False
    device_type: str = "cpu"
    rows: list[Row] = field(default_factory=list)

    def add(self, rows: list[Row]) -> None:
        """Add the rows of models that were timed together, at one size, batch and dtype."""
        for runtime in dict.fromkeys(row["runtime"] for row in rows):
            same = [row for row in rows if row["runtime"] == runtime]
            _compare_with_peers(same)
            self.rows += same

    @property
    def fastest_paths(self) -> list[Row]:
        """The row of each model's fastest runtime, compared with its peers' fastest runtimes."""
        paths: list[Row] = []
        for _, rows in groupby(self.rows, _input_label):
            best: dict[str, Row] = {}
            for row in filter(lambda row: "latency_ms" in row, rows):
                if row["latency_ms"] <= best.get(row["model"], row)["latency_ms"]:
                    best[row["model"]] = {key: row[key] for key in _FASTEST_PATH_KEYS if key in row}
            _compare_with_peers(list(best.values()))
            paths += best.values()
        return paths

    @property
    def failures(self) -> list[str]:
        return [
            f"{row['model']} ({_setting_label(row)}): {text}"
            for row in self.rows
            for key, text in row.items()
            if key.endswith("_error")
        ]

    def __str__(self) -> str:
        parts = [f"{self.device}; PyTorch {self.torch}"]
        for setting, rows in groupby(self.rows, _setting_label):
            parts.append(f"{setting}\n{_table(list(rows))}")
        if len({row["runtime"] for row in self.rows}) > 1:
            for inputs, rows in groupby(self.fastest_paths, _input_label):
                table = _table(list(rows), ("model", "runtime"))
                parts.append(f"{inputs}: each model's fastest path\n{table}")
        return "\n\n".join([*parts, *(f"failed: {failure}" for failure in self.failures)])

    def plot(self, path: Path) -> None:
        """Save a bar chart of the latencies, with one panel for each setting."""
        timed = (row for row in self.rows if "latency_ms" in row)
        panels = [(setting, list(rows)) for setting, rows in groupby(timed, _setting_label)]
        if not panels:
            return
        columns = min(2, len(panels))
        heights = [
            1.2 + 0.26 * max(len(rows) for _, rows in panels[first : first + columns])
            for first in range(0, len(panels), columns)
        ]
        figure = Figure((6.5 * columns, sum(heights) + 0.4), layout="constrained")
        grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
        for number, (setting, rows) in enumerate(panels):
            axes = figure.add_subplot(grid[divmod(number, columns)])
            names = [row["model"].replace("$", r"\$") for row in rows]
            medians = [row["latency_ms"] for row in rows]
            spread = [
                [abs(r["latency_quartiles_ms"][i] - r["latency_ms"]) for r in rows] for i in (0, 1)
            ]
            colours = [
                _OUR_COLOUR if any(ours in name for ours in BACKBONES) else _PEER_COLOUR
                for name in names
            ]
            bars = axes.barh(names, medians, xerr=spread, color=colours, ecolor="#333333")
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.invert_yaxis()
            axes.margins(x=0.14, y=0.02)
            axes.set(title=setting, xlabel="Latency in ms: median and quartiles")
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(self.device)
        figure.savefig(path, dpi=110, metadata=SIGNATURE)
