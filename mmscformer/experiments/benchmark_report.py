"""The benchmark's results, as data, a table and a plot."""

from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from ..backbones import BACKBONES
from ..data.drawing import SIGNATURE
from ..text import format_table
from .benchmark_models import GROUPS

Row = dict[str, Any]
# Each column's key, unit and format.
_COLUMNS = {
    "M params": ("parameters", 1e6, ".1f"),
    "GMACs": ("macs", 1e9, ".2f"),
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
_OF_A_PATH = (
    *("model", "runtime", "size", "batch", "dtype", "parameters", "macs"),
    *("latency_ms", "latency_quartiles_ms", "floor_ms", "over_floor"),
)
_OURS, _OTHERS = "#d1495b", "#7f8c99"


def _time_models(row: Row) -> str:
    height, width = row["size"]
    return f"{height}x{width}, batch {row['batch']}, {row['dtype']}"


def _setting(row: Row) -> str:
    return f"{_time_models(row)}, {row['runtime']}"


def _compare_with_peers(rows: list[Row]) -> None:
    times = {row["model"]: row["latency_ms"] for row in rows if "latency_ms" in row}
    for row in rows:
        _, peers = GROUPS.get(row["model"], (0, ()))
        if peers and all(name in times for name in (row["model"], *peers)):
            row["over_fastest_peer"] = row["latency_ms"] / min(times[p] for p in peers)


def _table(rows: list[Row], names_runtimes: bool = False) -> str:
    def cell(row: Row, key: str, unit: float, form: str) -> str:
        values = row.get(key, [])
        return " to ".join(f"{each / unit:{form}}" for each in np.atleast_1d(values))

    shown = {name: c for name, c in _COLUMNS.items() if any(c[0] in row for row in rows)}
    words = ["model", *["runtime"] * names_runtimes]
    lines = [
        [*(row[word] for word in words), *(cell(row, *c) for c in shown.values())] for row in rows
    ]
    return format_table([*words, *shown], lines)


@dataclass
class BenchmarkReport:
    """``str()`` of it is the table. A row is one model in one setting, and lacks what failed."""

    device: str
    torch: str
    with_cp: bool = False
    device_type: str = "cpu"
    rows: list[Row] = field(default_factory=list)

    def add(self, rows: list[Row]) -> None:
        """Take one race's rows."""
        for runtime in dict.fromkeys(row["runtime"] for row in rows):
            same = [row for row in rows if row["runtime"] == runtime]
            _compare_with_peers(same)
            self.rows += same

    @property
    def fastest_paths(self) -> list[Row]:
        """Each model's row with the lowest median, compared with its peers' rows of that kind."""
        paths: list[Row] = []
        for _, rows in groupby(self.rows, _time_models):
            best: dict[str, Row] = {}
            for row in filter(lambda row: "latency_ms" in row, rows):
                if row["latency_ms"] <= best.get(row["model"], row)["latency_ms"]:
                    best[row["model"]] = {key: row[key] for key in _OF_A_PATH if key in row}
            _compare_with_peers(list(best.values()))
            paths += best.values()
        return paths

    @property
    def failures(self) -> list[str]:
        return [
            f"{row['model']} ({_setting(row)}): {text}"
            for row in self.rows
            for key, text in row.items()
            if key.endswith("_error")
        ]

    def __str__(self) -> str:
        parts = [f"{self.device}; PyTorch {self.torch}"]
        for setting, rows in groupby(self.rows, _setting):
            parts.append(f"{setting}\n{_table(list(rows))}")
        if len({row["runtime"] for row in self.rows}) > 1:
            for race, rows in groupby(self.fastest_paths, _time_models):
                parts.append(f"{race}: each model's fastest path\n{_table(list(rows), True)}")
        return "\n\n".join([*parts, *(f"failed: {each}" for each in self.failures)])

    def plot(self, path: Path) -> None:
        """One panel of bars for each setting."""
        timed = (row for row in self.rows if "latency_ms" in row)
        panels = [(setting, list(rows)) for setting, rows in groupby(timed, _setting)]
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
                _OURS if any(ours in name for ours in BACKBONES) else _OTHERS for name in names
            ]
            bars = axes.barh(names, medians, xerr=spread, color=colours, ecolor="#333333")
            axes.bar_label(bars, fmt="%.1f", padding=3)
            axes.invert_yaxis()
            axes.margins(x=0.14, y=0.02)
            axes.set(title=setting, xlabel="Latency in ms: median and quartiles")
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(self.device)
        figure.savefig(path, dpi=110, metadata=SIGNATURE)
