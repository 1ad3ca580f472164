"""Runs a classifier on one picture, and draws its answer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmpretrain.datasets.categories import IMAGENET_CATEGORIES
from mmpretrain.models import ImageClassifier
from mmpretrain.structures import DataSample
from PIL import Image

from ..data.drawing import draw_overlay
from ..data.imagenet import are_wordnet_ids, is_imagenet
from ..tasks.interface import Found, Prediction


def _readable(classes: Sequence[str]) -> Sequence[str]:
    """ImageNet's folders are WordNet ids. Add the words for them."""
    if not (are_wordnet_ids(classes) and is_imagenet(classes, len(classes))):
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


def _best(sample: DataSample, count: int) -> dict[int, float]:
    scores, labels = sample.pred_score.topk(min(count, len(sample.pred_score)))
    return dict(zip(labels.tolist(), scores.tolist(), strict=True))


def predict_picture(
    model: ImageClassifier,
    batch: dict[str, Any],
    picture: np.ndarray,
    classes: Sequence[str],
    *,
    top_k: int,
    **_: object,
) -> Prediction:
    best, names = _best(model.test_step(batch)[0], top_k), _readable(classes)
    records: list[Found] = [
        {"category_id": label, "category_name": names[label], "score": round(score, 6)}
        for label, score in best.items()
    ]
    height, width = picture.shape[:2]
    return Prediction(width, height, records, None, lambda: draw_classes(picture, classes, best))


def draw_sample(
    sample: DataSample, picture: np.ndarray, classes: Sequence[str]
) -> dict[str, Image.Image]:
    """A tested sample's label, and its three best classes."""
    return {
        "label": draw_classes(picture, classes, dict.fromkeys(sample.gt_label.tolist())),
        "prediction": draw_classes(picture, classes, {**_best(sample, 3)}),
    }
