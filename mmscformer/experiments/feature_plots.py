"""Draws the analyses."""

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

# Users' names are text, whatever dollar signs they hold.
_STYLE: Any = {"font.size": 9, "axes.titlesize": 10, "text.parse_math": False}
_PANEL_INCHES = (3.3, 2.7)
VIEW_TITLES = {
    "spectrum": "Spectrum",
    "mutual_information": "Mutual information between channels",
    "tsne": "t-SNE of the channels",
}
# A view's name, its numbers, and the panel's title.
Panel = tuple[str, np.ndarray, str]


def _spectrum(axes: Axes, values: np.ndarray) -> tuple[ScalarMappable, str]:
    def edges(length: int) -> tuple[float, float]:
        return (-(length // 2) - 0.5) / length, ((length - 1) // 2 + 0.5) / length

    extent = (*edges(values.shape[1]), *edges(values.shape[0]))
    axes.set(xlabel="horizontal frequency", ylabel="vertical frequency")
    return axes.imshow(values, "magma", extent=extent, origin="lower"), "log(1 + power)"


def _mutual_information(axes: Axes, values: np.ndarray) -> tuple[ScalarMappable, str]:
    axes.set(xlabel="channel", ylabel="channel")
    # The diagonal, each channel's entropy, would take up the whole scale.
    others = np.ma.masked_array(values, np.eye(len(values), dtype=bool))
    return axes.imshow(others, "viridis", vmin=0, interpolation="nearest"), "nats"


def _tsne(axes: Any, points: np.ndarray) -> tuple[ScalarMappable, str]:
    for axis, name in zip((axes.xaxis, axes.yaxis, axes.zaxis), "123", strict=True):
        axis.set(major_locator=MaxNLocator(3), ticklabels=[])
        axis.set_label_text(f"t-SNE {name}")
        axis.labelpad = -13
    return axes.scatter(*points.T, c=np.arange(len(points)), s=9, cmap="turbo"), "channel"


_PAINTERS = {"spectrum": _spectrum, "mutual_information": _mutual_information, "tsne": _tsne}


@rc_context(_STYLE)
def draw_views(path: Path, title: str, rows: Sequence[Sequence[Panel]]) -> None:
    """A grid of panels, each with a colour bar of its own."""
    columns, (width, height) = max(map(len, rows)), _PANEL_INCHES
    figure = Figure((max(4.5, width * columns), height * len(rows) + 0.4), layout="constrained")
    grid = figure.add_gridspec(len(rows), columns)
    matrices = []
    for row, panels in enumerate(rows):
        for column, (view, values, heading) in enumerate(panels):
            axes = figure.add_subplot(
                grid[row, column], projection="3d" if view == "tsne" else None
            )
            painted, unit = _PAINTERS[view](axes, values)
            figure.colorbar(painted, ax=axes, label=unit, shrink=0.85)
            axes.set_title(heading)
            matrices += [painted] if view == "mutual_information" else []
    for matrix in matrices:  # Their unit is absolute, so they can share a scale.
        matrix.set_clim(0, max(each.get_clim()[1] for each in matrices))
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
    """A row of the images, then for each model its maps, their captions and its matrix."""
    count = len(images)
    size = (2.1 * count + 4, 2.5 * (len(results) + 1) + 0.3)
    figure = Figure(size, layout="constrained")
    grid = figure.subplots(len(results) + 1, count + 1, width_ratios=[1] * count + [1.15])
    grid[0, -1].set_axis_off()
    for number, (image, name) in enumerate(zip(images, names, strict=True)):
        grid[0, number].set_title(f"{number + 1}: {_short(name)}")
        for axes in grid[:, number]:
            axes.imshow(image)
            axes.set(xticks=[], yticks=[])
    for row, (model, (result, captions)) in zip(grid[1:], results.items(), strict=True):
        row[0].set_ylabel(_short(model, 30))
        for axes, cam, caption in zip(row, result["cam"], captions, strict=False):
            heat = axes.imshow(cam, "turbo", alpha=0.55, vmin=0, vmax=1)
            axes.set_title(_short(caption))
        figure.colorbar(heat, ax=row[-2], label="Grad-CAM", shrink=0.8)
        matrix, ticks = row[-1], range(1, count + 1)
        extent = (0.5, count + 0.5, count + 0.5, 0.5)
        shown = matrix.imshow(result["similarity"], "RdBu_r", vmin=-1, vmax=1, extent=extent)
        matrix.set(title="Pooled features", xlabel="image", xticks=ticks, yticks=ticks)
        figure.colorbar(shown, ax=matrix, label="cosine similarity", shrink=0.8)
        for (i, j), value in np.ndenumerate(result["similarity"] if count <= 5 else []):
            colour = "white" if abs(value) > 0.6 else "black"
            matrix.text(
                j + 1, i + 1, f"{value:.2f}", ha="center", va="center", color=colour, size=8
            )
    figure.suptitle(title, fontsize=12)
    figure.savefig(path, dpi=130, metadata=SIGNATURE)


def _short(text: str, limit: int = 22) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
