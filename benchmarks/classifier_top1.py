"""Scores a model's own ImageNet-1K classifier on a folder of labelled images.

    python benchmarks/classifier_top1.py data/imagenet_classes l=starter resnet50.a1_in1k

The folder holds images/, whose files all have one size, and labels.csv, with the columns `image`
and `class_index`. Each image is scored whole, with no resizing and no crop.
"""

import csv
from pathlib import Path

import torch
from probing import in_batches, load_classifier, probe_parser, read_batch

from mmscformer.checkpoint.load_timm import Normalised


@torch.no_grad()
def classifier_top1(model: Normalised, root: Path) -> float:
    """Return the top-1 accuracy, in percent, of a model from ``load_classifier``."""
    with (root / "labels.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    paths = [root / "images" / row["image"] for row in rows]
    labels = torch.tensor([int(row["class_index"]) for row in rows])
    predicted = []
    for batch in in_batches(paths):
        logits = model(read_batch(batch, model.mean.device))
        predicted.append(logits.argmax(1).cpu())
    return 100 * float((torch.cat(predicted) == labels).float().mean())


def main() -> None:
    args = probe_parser(__doc__, "holds images/ and labels.csv").parse_args()
    for name in args.models:
        score = classifier_top1(load_classifier(name, args.device), args.root)
        print(f"{name}: {score:.1f}", flush=True)


if __name__ == "__main__":
    main()
