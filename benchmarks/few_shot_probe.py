"""Scores a ridge classifier that is fitted on the frozen features of ten images per class.

    python benchmarks/few_shot_probe.py data/flower_photos l=starter resnet50.a1_in1k

The classifier reads the pooled last feature map at 192 pixels. A fixed random 100 images of each
class folder are divided into ten folds. It is fitted on each fold in turn and scored on the other
nine. The score is the mean top-1 accuracy.
"""

import random
from pathlib import Path
from statistics import mean

import numpy as np
from linear_probe import pooled_features, ridge_top1
from probing import load_features, probe_parser

from mmscformer.checkpoint.load_timm import Normalised
from mmscformer.data.class_labels import folder_names
from mmscformer.data.tree import find_images

SIZE, SHOTS, FOLDS = 192, 10, 10


def few_shot_top1(model: Normalised, root: Path) -> float:
    """Return the score, in percent, of a model from ``load_features`` on class folders."""
    by_class = []
    for name in folder_names(root):
        paths = random.Random(0).sample(find_images(root / name), SHOTS * FOLDS)
        by_class.append(pooled_features(model, paths, SIZE))
    scores = []
    for fold in range(FOLDS):
        in_fold = np.arange(SHOTS * FOLDS) // SHOTS == fold
        train = [features[in_fold] for features in by_class]
        test = [features[~in_fold] for features in by_class]
        scores.append(ridge_top1(train, test))
    return mean(scores)


def main() -> None:
    args = probe_parser(__doc__, "holds a folder for each class").parse_args()
    for name in args.models:
        score = few_shot_top1(load_features(name, args.device), args.root)
        print(f"{name}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
