"""Draws the figures of the ``analyze`` command."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..data.drawing import SIGNATURE

# Without parse_math, dollar signs in file and class names are drawn as they are.
_STYLE: Any = {"font.size": 9, "axes.titlesize": 10, "text.parse_math": False}
_PANEL_INCHES = (3.3, 2.7)
VIEW_TITLES = {
    "spectrum": "Spectrum",
    "mutual_information": "Mutual information between channels",
    "tsne": "t-SNE of the channels",
}
# A key of VIEW_TITLES, the values to draw, and the panel's title.
Panel = tuple[str, np.ndarray, str]


def _spectrum(axes: Axes, values: np.ndarray) -> tuple[ScalarMappable, str]:
    def edges(length: int) -> tuple[float, float]:
        return (-(length // 2) - 0.5) / length, ((length - 1) // 2 + 0.5) / length

    extent = (*edges(values.shape[1]), *edges(values.shape[0]))
    axes.set(xlabel="horizontal frequency", ylabel="vertical frequency")
    return axes.imshow(values, "magma", extent=extent, origin="lower"), "log(1 + power)"


def _mutual_information(axes: Axes, values: np.ndarray) -> tuple[ScalarMappable, str]:
    axes.set(xlabel="channel", ylabel="channel")
    # The diagonal, each channel's entropy, is masked because it would dominate the colour scale.
    others = np.ma.masked_array(values, np.eye(len(values), dtype=bool))
    return axes.imshow(others, "viridis", vmin=0, interpolation="nearest"), "nats"


def _tsne(axes: Any, points: np.ndarray) -> tuple[ScalarMappable, str]:
    for axis, name in zip((axes.xaxis, axes.yaxis, axes.zaxis), "123", strict=True):
        axis.set(major_locator=MaxNLocator(3), ticklabels=[])
        axis.set_label_text(f"t-SNE {name}")
        axis.labelpad = -13
    return axes.scatter(*points.T, c=np.arange(len(points)), s=9, cmap="turbo"), "channel"


_PLOTTERS = {"spectrum": _spectrum, "mutual_information": _mutual_information, "tsne": _tsne}


@rc_context(_STYLE)
def draw_views(path: Path, title: str, rows: Sequence[Sequence[Panel]]) -> None:
    """Save a grid of panels, each with its own colour bar."""
    columns, (width, height) = max(map(len, rows)), _PANEL_INCHES
    figure = Figure((max(4.5, width * columns), height * len(rows) + 0.4), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns)
    matrices = []
    for row, panels in enumerate(rows):
        for column, (view, values, heading) in enumerate(panels):
            axes = figure.add_subplot(
                grid[row, column], projection="3d" if view == "tsne" else None
            )
            mappable, unit = _PLOTTERS[view](axes, values)
            figure.colorbar(mappable, ax=axes, label=unit, shrink=0.85)
            axes.set_title(heading)
            if view == "mutual_information":
                matrices.append(mappable)
    for matrix in matrices:  # They are all in nats, so they can share a colour scale.
        matrix.set_clim(0, max(other.get_clim()[1] for other in matrices))
    figure.suptitle(title, fontsize=12, wrap=True)
    figure.savefig(path, dpi=130, metadata=SIGNATURE)


@rc_context(_STYLE)
def draw_grad_cam(
    path: Path,
    title: str,
    images: np.ndarray,
    names: Sequence[str],
    results: Mapping[str, tuple[Mapping[str, np.ndarray], Sequence[str]]],
) -> None:
    """Save a row of images, then a row per model of captioned heatmaps and a similarity matrix."""
    count = len(images)
    size = (2.1 * count + 4, 2.5 * (len(results) + 1) + 0.3)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(results) + 1, count + 1, width_ratios=[1] * count + [1.15])
    grid[0, -1].set_axis_off()
    for number, (image, name) in enumerate(zip(images, names, strict=True)):
        grid[0, number].set_title(f"{number + 1}: {_truncate(name)}")
        for axes in grid[:, number]:
            axes.imshow(image)
            axes.set(xticks=[], yticks=[])
    for row, (model, (result, captions)) in zip(grid[1:], results.items(), strict=True):
        row[0].set_ylabel(_truncate(model, 30))
        for axes, cam, caption in zip(row, result["cam"], captions, strict=False):
            heat = axes.imshow(cam, "turbo", alpha=0.55, vmin=0, vmax=1)
            axes.set_title(_truncate(caption))
        figure.colorbar(heat, ax=row[-2], label="Grad-CAM", shrink=0.8)
        matrix, ticks = row[-1], range(1, count + 1)
        extent = (0.5, count + 0.5, count + 0.5, 0.5)
        shown = matrix.imshow(result["similarity"], "RdBu_r", vmin=-1, vmax=1, extent=extent)
        matrix.set(title="Pooled features", xlabel="image", xticks=ticks, yticks=ticks)
        figure.colorbar(shown, ax=matrix, label="cosine similarity", shrink=0.8)
        if count > 5:  # The cells are too small for numbers.
            continue
        for (i, j), value in np.ndenumerate(result["similarity"]):
            colour = "white" if abs(value) > 0.6 else "black"
            matrix.text(
                j + 1, i + 1, f"{value:.2f}", ha="center", va="center", color=colour, size=8
            )
    figure.suptitle(title, fontsize=12)
    figure.savefig(path, dpi=130, metadata=SIGNATURE)


def _truncate(text: str, limit: int = 22) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
