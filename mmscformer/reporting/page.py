"""Fills the report's template. Jinja escapes every name."""

import math
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2
import numpy as np

from ..data.colours import class_colour
from ..tasks.verdict import Verdict
from . import charts
from .run_folder import Curves

SIGNATURE = '<meta name="generator" content="mmscformer">'
_MOST_IN_MATRIX, _MOST_WITH_NUMBERS, _MIX_UPS = 200, 24, 10


class Example(NamedTuple):
    name: str
    words: str
    truth: str
    prediction: str


def render(
    verdict: Verdict, classes: Sequence[str], history: tuple[Curves, Curves], **facts: object
) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = lambda value: "n/a" if math.isnan(value) else f"{value:.3f}"
    environment.filters["count"] = "{:,}".format
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    is_detector = verdict.threshold is not None
    weakest_first = verdict.weakest_first
    shown = sorted(weakest_first[:_MOST_IN_MATRIX]) + [len(classes)] * is_detector
    text = template.render(
        verdict=verdict,
        classes=classes,
        colours=["#{:02x}{:02x}{:02x}".format(*class_colour(i)) for i in range(len(classes))],
        columns={"precision": verdict.precision, "recall": verdict.recall, **verdict.scores},
        counts=verdict.counts,
        weakest_first=weakest_first,
        true_names=[*classes, "(background)"],
        predicted_names=[*classes, "(missed)"],
        shown=shown,
        has_numbers=len(shown) <= _MOST_WITH_NUMBERS,
        cells=verdict.confusion.tolist(),
        row_totals=verdict.confusion.sum(axis=1).tolist(),
        mix_ups=_mix_ups(verdict.confusion[: len(classes), : len(classes)]),
        charts=_charts(verdict, *history),
        **facts,
    )
    return text.encode(errors="replace")  # A file's name need not be valid text.


def _mix_ups(confusion: np.ndarray) -> list[tuple[int, int]]:
    wrong = confusion * ~np.eye(len(confusion), dtype=bool)
    places = np.argsort(-wrong, axis=None, kind="stable")[: min(_MIX_UPS, np.count_nonzero(wrong))]
    return [divmod(place, len(wrong)) for place in places.tolist()]


def _charts(verdict: Verdict, losses: Curves, scores: Curves) -> dict[str, str]:
    drawn = {}
    if len(losses) == 2:  # The total, and its only part.
        losses = {"loss": losses["loss"]}
    for title, curves in (("Training loss", losses), ("Validation scores", scores)):
        if curves:
            lines = {name: (list(each), list(each.values())) for name, each in curves.items()}
            drawn[title] = charts.line_chart(lines, "step")
    if verdict.curves:
        (name, xs), *others = ((name, each.tolist()) for name, each in verdict.curves.items())
        lines = {title: (xs, ys) for title, ys in others}
        drawn["By score threshold"] = charts.line_chart(lines, name, verdict.threshold)
    return drawn
