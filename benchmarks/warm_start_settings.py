"""Compares warm-start settings by a short run each, scored with a linear probe.

The probe is fitted on 50 pictures a class, and scored on 200 other training pictures a class:
the validation set plays no part.

    python benchmarks/warm_start_settings.py data/cifar10/train [SETTING[+SETTING]...]
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mmscformer
from mmscformer.data.pictures import find_pictures, read_picture
from mmscformer.weights import load_backbone

STEPS, SIZE, LABELLED, HELD_OUT = 300, 64, 50, 200
# Changes from `warm-start`'s defaults.
SETTINGS = {
    "default": {},
    "mse": {"model.loss": "mse"},
    "deep": {"model.stage_weights": (0.25, 0.5, 1, 2)},
    "linear": {"model.hidden_adapters": False},
    "resnet50": {"model.teacher": "resnet50.a1_in1k"},
    "lr6": {"optim_wrapper.optimizer.lr": 6e-3},
    "small_crops": {"train_dataloader.dataset.min_share": 0.3},
}


def probe(weights: Path, root: Path) -> float:
    backbone = mmscformer.SCFormer("xxs", out_indices=3).eval()
    load_backbone(backbone, weights)
    features = []
    for folder in sorted(root.iterdir()):
        paths = find_pictures(folder)[: LABELLED + HELD_OUT]
        pictures = [cv2.resize(read_picture(path), (SIZE, SIZE), None, 0, 0, 2) for path in paths]
        rgb = (np.stack(pictures)[..., ::-1] - (123.675, 116.28, 103.53)) / (58.395, 57.12, 57.375)
        with torch.no_grad():
            (maps,) = backbone(torch.from_numpy(rgb).float().permute(0, 3, 1, 2))
        features.append(maps.mean((2, 3)).numpy())
    labels = np.arange(len(features))
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    model.fit(np.concatenate([each[:LABELLED] for each in features]), labels.repeat(LABELLED))
    held_out = np.concatenate([each[LABELLED:] for each in features])
    return 100 * model.score(held_out, labels.repeat(HELD_OUT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="class folders")
    others = [f"linear+{name}" for name in list(SETTINGS) if name not in ("default", "linear")]
    parser.add_argument("settings", nargs="*", default=["default", "linear", *others])
    args = parser.parse_args()
    for name in args.settings:
        options = {"log_level": "WARNING"}
        for part in name.split("+"):
            options |= SETTINGS[part]
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            weights = mmscformer.warm_start(
                "xxs",
                args.root,
                Path(folder, "start.pth"),
                steps=STEPS,
                work_dir=folder,
                cfg_options=options,
            )
            seconds = time.process_time() - started
            print(f"{name}: top-1 {probe(weights, args.root):.1f}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
