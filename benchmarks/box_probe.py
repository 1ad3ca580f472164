"""Scores how well a backbone's frozen features classify COCO's ground-truth boxes.

    python benchmarks/box_probe.py data/coco_sample l=starter resnet50.a1_in1k

Each box of 32 pixels a side or more is described by RoIAlign on the feature maps at strides 16 and
32. A ridge classifier is fitted on train2017 and scored on val2017, and then the other way round.
The score is the mean accuracy over the classes that both splits have. It is meant for a sample of
COCO, and reads at most the first 1,000 images of each split.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from probing import load_features, probe_parser, read_batch
from torch import Tensor
from torchvision.ops import box_convert, roi_align

from mmscformer.checkpoint.load_timm import Normalised

MIN_SIDE = 32
MAX_IMAGES = 1000
STRIDES = (16, 32)
PENALTY = 1.0


class Objects(NamedTuple):
    features: Tensor  # (N, channels)
    labels: Tensor  # (N,) category ids


def describe_objects(model: Normalised, root: Path, split: str) -> Objects:
    coco = json.loads((root / "annotations" / f"instances_{split}.json").read_bytes())
    by_image = defaultdict(list)
    for annotation in coco["annotations"]:
        if not annotation["iscrowd"] and min(annotation["bbox"][2:]) >= MIN_SIDE:
            by_image[annotation["image_id"]].append(annotation)
    features, labels = [], []
    for image in coco["images"][:MAX_IMAGES]:
        annotations = by_image[image["id"]]
        if not annotations:
            continue
        pixels = read_batch([root / split / image["file_name"]], model.mean.device)
        boxes = pixels.new_tensor([annotation["bbox"] for annotation in annotations])
        boxes = box_convert(boxes, "xywh", "xyxy")
        pooled = []
        for feature_map, stride in zip(model(pixels)[-2:], STRIDES, strict=True):
            pooled.append(roi_align(feature_map.float(), [boxes], 1, 1 / stride, aligned=True))
        features.append(torch.cat(pooled, 1).flatten(1).cpu())
        labels += [annotation["category_id"] for annotation in annotations]
    return Objects(torch.cat(features), torch.tensor(labels))


def mean_class_accuracy(train: Objects, test: Objects) -> float:
    """Fit a ridge classifier to ``train``, and return its accuracy on ``test`` in percent."""
    mean, std = train.features.mean(0), train.features.std(0) + 1e-4
    inputs = F.normalize((train.features - mean) / std, dim=1)
    test_inputs = F.normalize((test.features - mean) / std, dim=1)
    counts = train.labels.bincount()
    # Rare classes get larger targets. Otherwise most boxes would be called people.
    targets = F.one_hot(train.labels) / counts.clamp_min(1).sqrt()
    gram = inputs.T @ inputs + PENALTY * torch.eye(inputs.shape[1])
    weights = torch.linalg.solve(gram, inputs.T @ targets)
    is_correct = (test_inputs @ weights).argmax(1) == test.labels
    shared = set(train.labels.tolist()) & set(test.labels.tolist())
    accuracies = [is_correct[test.labels == label].float().mean() for label in sorted(shared)]
    return 100 * float(torch.stack(accuracies).mean())


@torch.no_grad()
def box_accuracy(model: Normalised, root: Path) -> float:
    """Return the score, in percent, of a model from ``load_features`` on a COCO folder."""
    train = describe_objects(model, root, "train2017")
    val = describe_objects(model, root, "val2017")
    return (mean_class_accuracy(train, val) + mean_class_accuracy(val, train)) / 2


def main() -> None:
    args = probe_parser(__doc__, "holds annotations/, train2017/ and val2017/").parse_args()
    for name in args.models:
        score = box_accuracy(load_features(name, args.device), args.root)
        print(f"{name}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
