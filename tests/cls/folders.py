"""Class folders of tinted noise, and the ImageNet recipe shrunk to fit them."""

from pathlib import Path

import numpy as np
from PIL import Image

from ..helpers import TINY_ARCH, config

TINTS = {"red": (200, 30, 30), "green": (30, 200, 30), "青 {{x}}": (30, 30, 200)}
CLASSES = ["green", "red", "青 {{x}}"]


def draw_folders(root="data", classes=CLASSES, splits=(("train", 4), ("val", 2))):
    rng = np.random.default_rng(0)
    for split, count in splits:
        for name in classes:
            folder = Path(root, split, name)
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = rng.integers(-30, 30, (48, 56, 3)) + TINTS.get(name, 99)
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    return root


def small_run(size=40, epochs=1):
    """Return options that shrink a bundled classifier's run, but not its model."""
    options = {
        "optim_wrapper.type": "OptimWrapper",
        "train_cfg.max_epochs": epochs,
        "train_dataloader.batch_size": 4,
        "train_dataloader.num_workers": 0,
        "train_dataloader.pin_memory": False,
        "train_dataloader.dataset.pipeline.1.scale": size,
        "randomness.seed": 0,
    }
    for split in ("val", "test"):
        options[f"{split}_dataloader.num_workers"] = 0
        options[f"{split}_dataloader.dataset.pipeline.1.scale"] = size
        options[f"{split}_dataloader.dataset.pipeline.2.crop_size"] = size
    return options


def tiny_classifier(root="data", name="scformer_xxs_300e_in1k", options=None):
    tiny = {
        "model.backbone.arch._delete_": True,
        "model.backbone.arch": TINY_ARCH,
        "model.neck.in_channels": 16,
        "model.head.in_channels": 16,
        "auto_scale_lr.base_batch_size": 4,
    }
    return config(name, small_run() | tiny | (options or {}), root)
