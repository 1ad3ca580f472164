"""The report's charts and pictures, as addresses that hold their own data."""

import base64
import io
from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from PIL import Image

_PICTURE_SIDE = 720
Line = tuple[Sequence[float], Sequence[float]]


def _address(kind: str, contents: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents.getvalue()).decode()}"


def line_chart(lines: Mapping[str, Line], x_label: str, marked: float | None = None) -> str:
    figure = Figure(figsize=(5.2, 3.1), layout="constrained")
    axes = figure.subplots()
    for name, (xs, ys) in lines.items():
        axes.plot(xs, ys, label=name.replace("$", r"\$"), marker="o" if len(xs) < 15 else "")
    if marked is not None:
        axes.axvline(marked, color="grey", linestyle="--", linewidth=1)
    axes.set(xlabel=x_label, xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize="small", frameon=False)
    figure.savefig(contents := io.BytesIO(), format="svg", metadata={"Date": None})
    return _address("svg+xml", contents)


def picture(image: Image.Image) -> str:
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.save(contents := io.BytesIO(), "JPEG", quality=85)
    return _address("jpeg", contents)
