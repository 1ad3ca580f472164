"""Synthetic people, in the folder layouts of SYSU-MM01 and LLCM.

Only a person's build and stripes are the same in both modalities. In visible light they wear their
own colours on a bright background. In infrared they are a pale, blurred grey on a dark one, and
their stripes are light instead of dark.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from ..helpers import TINY_ARCH, config

WIDTH, HEIGHT = 32, 64


def draw_person(identity, infrared, rng):
    own = np.random.default_rng(identity)
    shoulders, waist, stance = own.uniform(4, 13), own.uniform(26, 46), own.uniform(2, 9)
    stripes, bag_height = own.integers(0, 4), own.choice([0, 18, 34])
    colours = [tuple(own.integers(20, 170, 3).tolist()) for _ in range(2)]
    background, stripe = tuple(rng.integers(170, 256, 3).tolist()), (0, 0, 0)
    if infrared:
        colours = [(int(rng.integers(110, 170)),) * 3 for _ in range(2)]
        background, stripe = (int(rng.integers(0, 50)),) * 3, (255, 255, 255)
    image = Image.new("RGB", (WIDTH, HEIGHT), background)
    pen, x = ImageDraw.Draw(image), WIDTH / 2 + rng.uniform(-2, 2)
    pen.ellipse((x - 4, 2, x + 4, 11), colours[1])
    for side in (-1, 1):
        pen.line((x + side * 2, waist, x + side * stance, 62), colours[1], 4)
    pen.rectangle((x - shoulders, 12, x + shoulders, waist), colours[0])
    for y in np.linspace(12, waist, stripes + 2)[1:-1]:
        pen.line((x - shoulders, y, x + shoulders, y), stripe, 2)
    if bag_height:
        pen.ellipse((x + shoulders - 3, bag_height, x + shoulders + 6, bag_height + 10), stripe)
    pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(0.8 * infrared))).astype(float)
    pixels += rng.normal(0, 8, (HEIGHT, WIDTH, 1))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _draw_folder(folder, identity, infrared, count, rng):
    folder = Path(folder, f"{identity:04d}")
    folder.mkdir(parents=True)
    paths = [folder / f"{number + 1:04d}.jpg" for number in range(count)]
    for path in paths:
        draw_person(identity, infrared, rng).save(path, quality=90)
    return paths


def _write_ids(path, identities):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(",".join(map(str, identities)) + "\n")


def draw_sysu(root, train=8, test=4, count=2):
    root, rng = Path(root), np.random.default_rng(0)
    everyone = range(1, train + test + 1)
    for name, part in dict(
        train=everyone[: train - 2], val=everyone[train - 2 : train], test=everyone[train:]
    ).items():
        _write_ids(root / f"exp/{name}_id.txt", part)
    for identity in everyone:
        for camera in range(1, 7):
            if (identity + camera) % 5 or camera == 6:  # As in the real set, few pass every camera.
                _draw_folder(root / f"cam{camera}", identity, camera in (3, 6), count, rng)
    return root


def draw_llcm(root, train=6, test=3):
    root, rng = Path(root), np.random.default_rng(0)
    _write_ids(root / "idx/test_id.txt", range(train, train + test))
    for kind in ("vis", "nir"):
        lines = [
            f"{path.relative_to(root)} {identity}\n"
            for identity in range(train)
            for path in _draw_folder(root / kind, identity, kind == "nir", 3, rng)
        ]
        (root / f"idx/train_{kind}.txt").write_text("".join(lines))
        for camera in range(1, 10):
            if (kind, camera) == ("nir", 3):
                continue
            for identity in range(train, train + test):
                _draw_folder(root / f"test_{kind}/cam{camera}", identity, kind == "nir", 1, rng)
    return root


def small_agw(root, dataset="sysu", options=None):
    """Return the bundled config with small images, a tiny backbone and four people per batch."""
    small = {
        "model.backbone.arch._delete_": True,
        "model.backbone.arch": TINY_ARCH,
        "model.backbone.init_cfg": None,
        "train_dataloader.batch_size": 32,
        "train_dataloader.dataset.pipeline.2": dict(crop_size=(HEIGHT, WIDTH), padding=2),
        "train_cfg.max_epochs": 2,
        "randomness.seed": 0,
    }
    for split in ("train", "val", "test"):
        small[f"{split}_dataloader.num_workers"] = 0
        small[f"{split}_dataloader.dataset.pipeline.1.scale"] = (WIDTH, HEIGHT)
    return config(f"agw_scformer_ml_{dataset}", small | (options or {}), root)
