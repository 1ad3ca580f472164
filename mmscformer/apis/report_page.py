"""Fills the report's template. Jinja escapes every name."""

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
SIGNATURE = '<meta name="generator" content="mmscformer">'
_MOST_IN_MATRIX, _MOST_WITH_NUMBERS, _MIX_UPS = 200, 24, 10
_IMAGE_SIDE = 720
Line = tuple[Sequence[float], Sequence[float]]


class Example(NamedTuple):
    name: str
    words: str
    truth: str
    prediction: str


def render(
    eval_result: EvalResult, classes: Sequence[str], history: tuple[Curves, Curves], **facts: object
) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = lambda value: "n/a" if math.isnan(value) else f"{value:.3f}"
    environment.filters["count"] = "{:,}".format
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    is_detector = eval_result.threshold is not None
    weakest_first = eval_result.weakest_first
    shown = sorted(weakest_first[:_MOST_IN_MATRIX]) + [len(classes)] * is_detector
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
        has_numbers=len(shown) <= _MOST_WITH_NUMBERS,
        cells=eval_result.confusion.tolist(),
        row_totals=eval_result.confusion.sum(axis=1).tolist(),
        mix_ups=_mix_ups(eval_result.confusion[: len(classes), : len(classes)]),
        charts=_charts(eval_result, *history),
        **facts,
    )
    return text.encode(errors="backslashreplace")  # A file's name need not be valid text.


def _mix_ups(confusion: np.ndarray) -> list[tuple[int, int]]:
    wrong = confusion * ~np.eye(len(confusion), dtype=bool)
    places = np.argsort(-wrong, axis=None, kind="stable")[: min(_MIX_UPS, np.count_nonzero(wrong))]
    return [divmod(place, len(wrong)) for place in places.tolist()]


def _charts(eval_result: EvalResult, losses: Curves, scores: Curves) -> dict[str, str]:
    drawn = {}
    if len(losses) == 2:  # The total, and its only part.
        losses = {"loss": losses["loss"]}
    for title, curves in (("Training loss", losses), ("Validation scores", scores)):
        if curves:
            lines = {name: (list(each), list(each.values())) for name, each in curves.items()}
            drawn[title] = line_chart(lines, "step")
    if eval_result.curves:
        (name, xs), *others = ((name, each.tolist()) for name, each in eval_result.curves.items())
        lines = {title: (xs, ys) for title, ys in others}
        drawn["By score threshold"] = line_chart(lines, name, eval_result.threshold)
    return drawn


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


def image(image: Image.Image) -> str:
    image.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
    image.save(contents := io.BytesIO(), "JPEG", quality=85)
    return _address("jpeg", contents)
