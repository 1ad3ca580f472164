"""Runs a classifier on pictures, and draws its answers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmpretrain.datasets.categories import IMAGENET_CATEGORIES
from mmpretrain.models import ImageClassifier
from mmpretrain.structures import DataSample
from PIL import Image

from ..data.imagenet import are_wordnet_ids, is_imagenet
from ..results.classes import best_of, draw_answers, prediction_of_scores
from ..tasks.interface import Prediction


def readable(classes: Sequence[str]) -> Sequence[str]:
    """ImageNet's folders are WordNet ids. Add the words for them."""
    if not (are_wordnet_ids(classes) and is_imagenet(classes, len(classes))):
        return classes
    pairs = zip(classes, IMAGENET_CATEGORIES, strict=True)
    return [f"{wnid} {words.partition(',')[0]}" for wnid, words in pairs]


def draw_classes(
    picture: np.ndarray, classes: Sequence[str], scores: Mapping[int, float | None]
) -> Image.Image:
    """The picture, with these classes and their scores listed below it."""
    return draw_answers(picture, readable(classes), scores)


def _scores(sample: DataSample) -> np.ndarray:
    return sample.pred_score.float().cpu().numpy()


def predict_batch(
    model: ImageClassifier,
    batch: dict[str, Any],
    pictures: Sequence[np.ndarray],
    classes: Sequence[str],
    *,
    top_k: int,
    **_: object,
) -> list[Prediction]:
    return [
        prediction_of_scores(picture, readable(classes), _scores(sample), top_k)
        for picture, sample in zip(pictures, model.test_step(batch), strict=True)
    ]


def record_prediction(sample: DataSample, prediction: Prediction) -> None:
    by_label = sorted(prediction.objects, key=lambda each: each["category_id"])
    sample.set_pred_score([each["score"] for each in by_label])
    sample.set_pred_label(prediction.objects[0]["category_id"])


def draw_sample(
    sample: DataSample, picture: np.ndarray, classes: Sequence[str]
) -> dict[str, Image.Image]:
    """A tested sample's label, and its three best classes."""
    return {
        "label": draw_classes(picture, classes, dict.fromkeys(sample.gt_label.tolist())),
        "prediction": draw_classes(picture, classes, {**best_of(_scores(sample), 3)}),
    }
