"""Renders the report's HTML page. Jinja escapes all class and file names."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ..data.drawing import class_colour
from ..data.evaluation import EvalResult

Curves = dict[str, dict[int, float]]  # By name, then by step.
Line = tuple[Sequence[float], Sequence[float]]
SIGNATURE = '<meta name="generator" content="mmscformer">'
_MAX_MATRIX_CLASSES = 200
_MAX_ANNOTATED_CLASSES = 24  # A larger confusion matrix has no numbers in its cells.
_MAX_CONFUSIONS = 10
_MAX_IMAGE_SIDE = 720


class Example(NamedTuple):
    """One of the worst images. ``truth`` and ``prediction`` are drawings, as data URLs."""

    name: str
    description: str
    truth: str
    prediction: str


def render(
    eval_result: EvalResult,
    classes: Sequence[str],
    history: tuple[Curves, Curves],
    **context: object,
) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = lambda value: "n/a" if math.isnan(value) else f"{value:.3f}"
    environment.filters["count"] = "{:,}".format
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    weakest_first = eval_result.weakest_first
    shown = sorted(weakest_first[:_MAX_MATRIX_CLASSES])
    if eval_result.threshold is not None:  # A detector has a background row and a missed column.
        shown.append(len(classes))
    text = template.render(
        eval_result=eval_result,
        classes=classes,
        colours=["#{:02x}{:02x}{:02x}".format(*class_colour(i)) for i in range(len(classes))],
        columns={
            "precision": eval_result.precision,
            "recall": eval_result.recall,
            **eval_result.scores,
        },
        counts=eval_result.counts,
        weakest_first=weakest_first,
        true_names=[*classes, "(background)"],
        predicted_names=[*classes, "(missed)"],
        shown=shown,
        has_numbers=len(shown) <= _MAX_ANNOTATED_CLASSES,
        cells=eval_result.confusion,
        row_totals=eval_result.confusion.sum(axis=1).tolist(),
        top_confusions=_top_confusions(eval_result.confusion[: len(classes), : len(classes)]),
        charts=_charts(eval_result, *history),
        **context,
    )
    return text.encode(errors="backslashreplace")  # A file name may not be valid Unicode.


def _top_confusions(confusion: np.ndarray) -> list[tuple[int, int]]:
    """Return the (true, predicted) class pairs that are confused most often."""
    pairs = [(row, column) for row, column in np.argwhere(confusion).tolist() if row != column]
    return sorted(pairs, key=lambda pair: -confusion[pair])[:_MAX_CONFUSIONS]


def _charts(eval_result: EvalResult, losses: Curves, scores: Curves) -> dict[str, str]:
    charts = {}
    if len(losses) == 2:  # The total equals its only term, so plot it once.
        losses = {"loss": losses["loss"]}
    for title, curves in (("Training loss", losses), ("Validation scores", scores)):
        if curves:
            lines = {name: (list(curve), list(curve.values())) for name, curve in curves.items()}
            charts[title] = _line_chart(lines, "step")
    if eval_result.curves:
        (x_label, xs), *others = eval_result.curves.items()
        lines = {name: (xs.tolist(), ys.tolist()) for name, ys in others}
        charts["By score threshold"] = _line_chart(lines, x_label, eval_result.threshold)
    return charts


def _data_url(kind: str, contents: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents.getvalue()).decode()}"


def _line_chart(lines: Mapping[str, Line], x_label: str, marked: float | None = None) -> str:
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
    contents = io.BytesIO()
    figure.savefig(contents, format="svg", metadata={"Date": None})
    return _data_url("svg+xml", contents)


def image_url(image: Image.Image) -> str:
    """Shrink the image in place, and return it as a JPEG data URL."""
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    contents = io.BytesIO()
    image.save(contents, "JPEG", quality=85)
    return _data_url("jpeg", contents)
