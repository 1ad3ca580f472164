"""Runs a classifier on one picture, and draws its answer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmpretrain.datasets.categories import IMAGENET_CATEGORIES
from PIL import Image

from ..data.drawing import draw_overlay
from ..data.prediction import Prediction


def are_imagenet_ids(classes: Sequence[str]) -> bool:
    return (
        len(classes) == 1000
        and (classes[0], classes[-1]) == ("n01440764", "n15075141")
        and all(re.fullmatch(r"n\d{8}", name) for name in classes)
    )


def _readable(classes: Sequence[str]) -> Sequence[str]:
    """ImageNet's folders are WordNet ids. Add the words for them."""
    if not are_imagenet_ids(classes):
        return classes
    pairs = zip(classes, IMAGENET_CATEGORIES, strict=True)
    return [f"{wnid} {words.partition(',')[0]}" for wnid, words in pairs]


def draw_classes(
    picture: np.ndarray, classes: Sequence[str], scores: Mapping[int, float | None]
) -> Image.Image:
    """The picture, with these classes and their scores listed below it."""
    names = _readable(classes)
    lines = [names[i] if s is None else f"{names[i]} {s:.0%}" for i, s in scores.items()]
    return draw_overlay(picture, lines, listed=range(len(lines)))


def _best(sample: Any, count: int) -> dict[int, float]:
    scores, labels = sample.pred_score.topk(min(count, len(sample.pred_score)))
    return dict(zip(labels.tolist(), scores.tolist(), strict=True))


def predict_picture(
    model: Any,
    batch: dict[str, Any],
    picture: np.ndarray,
    classes: Sequence[str],
    *,
    top_k: int,
    **_: Any,
) -> Prediction:
    best, names = _best(model.test_step(batch)[0], top_k), _readable(classes)
    records = [
        {"category_id": label, "category_name": names[label], "score": round(score, 6)}
        for label, score in best.items()
    ]
    height, width = picture.shape[:2]
    return Prediction(width, height, records, None, lambda: draw_classes(picture, classes, best))


def draw_sample(sample: Any, picture: np.ndarray, classes: Sequence[str]) -> dict[str, Image.Image]:
    """A tested sample's label, and its three best classes."""
    return {
        "label": draw_classes(picture, classes, dict.fromkeys(sample.gt_label.tolist())),
        "prediction": draw_classes(picture, classes, {**_best(sample, 3)}),
    }
