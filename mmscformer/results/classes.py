"""A classifier's answer, as records and as a drawing."""

from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from ..data.drawing import draw_overlay
from .prediction import Found, Prediction


def draw_answers(
    picture: np.ndarray, names: Sequence[str], scores: Mapping[int, float | None]
) -> Image.Image:
    """The picture, with these classes and their scores listed below it."""
    lines = [names[i] if s is None else f"{names[i]} {s:.0%}" for i, s in scores.items()]
    return draw_overlay(picture, lines, listed=range(len(lines)))


def best_of(scores: np.ndarray, count: int) -> dict[int, float]:
    return {i: float(scores[i]) for i in np.argsort(-scores, kind="stable")[:count].tolist()}


def prediction_of_scores(
    picture: np.ndarray, names: Sequence[str], scores: np.ndarray, top_k: int
) -> Prediction:
    best = best_of(scores, top_k)
    records: list[Found] = [
        {"category_id": label, "category_name": names[label], "score": round(score, 6)}
        for label, score in best.items()
    ]
    height, width = picture.shape[:2]
    return Prediction(width, height, records, None, lambda: draw_answers(picture, names, best))
