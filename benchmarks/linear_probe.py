"""How well a ridge classifier does on a backbone's last map, frozen and pooled.

    python benchmarks/linear_probe.py data/cifar10 s=starter s=random resnet18.a1_in1k

A model is ARCH=WEIGHTS for SCFormer, or else a timm model. The classifier is fitted on each
training folder's first 100 pictures, which also choose its penalty, and scored on all of val/.
`--draws N` repeats that with the next 100, and so on, and gives the median.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from statistics import median

import cv2
import numpy as np
import torch
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mmscformer.backbones import SCFORMER_VARIANTS, SCFormer
from mmscformer.data.class_folders import folder_names
from mmscformer.data.pictures import find_pictures, read_picture
from mmscformer.loading.from_timm import Normalised, load_timm_model
from mmscformer.weights import load_backbone

SIZE, PER_CLASS = 96, 100
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(name: str) -> Callable[[torch.Tensor], list[torch.Tensor]]:
    arch, _, weights = name.partition("=")
    if arch not in SCFORMER_VARIANTS:
        return Normalised.from_timm(load_timm_model(name, features_only=True))
    torch.manual_seed(0)
    backbone = SCFormer(arch).eval()
    if weights != "random":
        load_backbone(backbone, weights)
    return Normalised(backbone, MEAN, STD)


@torch.no_grad()
def features(model: Callable[..., list[torch.Tensor]], paths: list[Path]) -> np.ndarray:
    bgr = [cv2.resize(read_picture(p), (SIZE, SIZE), interpolation=cv2.INTER_CUBIC) for p in paths]
    pixels = torch.from_numpy(np.stack(bgr)).flip(3).permute(0, 3, 1, 2) / 255
    return torch.cat([model(batch)[-1].mean((2, 3)) for batch in pixels.split(25)]).numpy()


def labelled(by_class: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(by_class), np.arange(len(by_class)).repeat(list(map(len, by_class)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="holds train/<class>/ and val/<class>/")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--draws", type=int, default=1)
    args = parser.parse_args()
    classes = folder_names(args.root / "train")
    for name in args.models:
        model = load(name)
        train, val = (
            [features(model, find_pictures(args.root / split / each)[:count]) for each in classes]
            for split, count in (("train", args.draws * PER_CLASS), ("val", None))
        )
        scores = []
        for start in range(0, args.draws * PER_CLASS, PER_CLASS):
            probe = make_pipeline(StandardScaler(), RidgeClassifierCV(np.logspace(0, 4, 9)))
            probe.fit(*labelled([each[start : start + PER_CLASS] for each in train]))
            scores.append(100 * probe.score(*labelled(val)))
        print(f"{name}: {median(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})", flush=True)


if __name__ == "__main__":
    main()
