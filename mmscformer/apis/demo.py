"""Trains a small detector and a small segmentor on synthetic shapes, with nothing to download."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from ..bundled import BUNDLED_DIR
from ..console import warn
from ..device import cuda_problem
from ..extras import require
from ..fileio import check_overwrite, expands_home, json_matching
from .test import test
from .train import train

_CONFIGS = {"Mask R-CNN": "maskrcnn_shapes", "Semantic FPN": "fpn_shapes"}
_CORNERS_BY_CLASS = {"circle": 32, "square": 4, "triangle": 3}


@expands_home
def run_demo(
    work_dir: str | os.PathLike[str] = "work_dirs/demo", iterations: int | None = None
) -> dict[str, dict[str, float | None]]:
    """Draw the data, train both models, and return each one's metrics on held-out images.

    Args:
        work_dir: Where to write ``data/``, and each model's checkpoint and ``predictions/``.
        iterations: Overrides the number of training steps per model.
    """
    for toolbox in ("mmdet.models", "mmseg.models"):
        require(toolbox)
    work_dir = Path(work_dir)
    data = work_dir / "data"
    if any(data.glob("*")):  # Only overwrite the files of a previous demo.
        labels = data / "train.json"
        check_overwrite(labels if labels.exists() else data, json_matching(_is_demo_dataset))
        for name in _CONFIGS.values():
            for old_prediction in (work_dir / name / "predictions").glob("[0-9]" * 4 + ".png"):
                old_prediction.unlink()
    draw_dataset(data)
    # Skip validation, because test() scores each model afterwards.
    options: dict[str, Any] = {"val_cfg": None, "val_dataloader": None, "val_evaluator": None}
    if iterations is not None:
        options["train_cfg.max_iters"] = iterations
    device = None
    problem = cuda_problem()
    if problem:  # The demo is small enough for a CPU.
        warn(f"{problem} The demo runs on the CPU.")
        device = "cpu"
    results = {}
    for title, name in _CONFIGS.items():
        config = BUNDLED_DIR / "examples" / f"{name}.py"
        folder = work_dir / name
        runner = train(
            config,
            work_dir=folder,
            data_root=data,
            device=device,
            restart=True,
            cfg_options=options,
        )
        results[title] = test(
            config,
            str(runner.checkpoint_hook.last_ckpt),
            work_dir=folder,
            data_root=data,
            device=device,
            show_dir=folder / "predictions",
            out=folder / "metrics.json",
        )
    return results


def draw_dataset(
    root: Path, train: int = 400, val: int = 24, size: int = 128, seed: int = 0
) -> None:
    """Write ``images/<split>/``, ``labels/<split>/`` and ``<split>.json`` (COCO) under ``root``."""
    rng = np.random.default_rng(seed)
    categories = [{"id": i, "name": name} for i, name in enumerate(_CORNERS_BY_CLASS, 1)]
    root.mkdir(parents=True, exist_ok=True)
    # Written first, so that a later demo recognises a half-written folder as its own.
    (root / "train.json").write_text(json.dumps({"images": [], "categories": categories}))
    for split, count in {"train": train, "val": val}.items():
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True, exist_ok=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for image_id in range(1, count + 1):
            name = f"{image_id:04d}.png"
            image, labels, objects = _draw_scene(rng, size)
            image.save(root / "images" / split / name)
            labels.save(root / "labels" / split / name)
            images.append({"id": image_id, "file_name": name, "width": size, "height": size})
            for record in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": image_id, **record})
        coco = {"images": images, "annotations": annotations, "categories": categories}
        (root / f"{split}.json").write_text(json.dumps(coco))


def _is_demo_dataset(coco: dict[str, Any]) -> bool:
    """Return whether ``draw_dataset`` wrote this COCO file."""
    names = [image["file_name"] for image in coco["images"]]
    classes = [category["name"] for category in coco["categories"]]
    expected_names = [f"{i + 1:04d}.png" for i in range(len(names))]
    return classes == list(_CORNERS_BY_CLASS) and names == expected_names


def _draw_scene(
    rng: np.random.Generator, size: int
) -> tuple[Image.Image, Image.Image, list[dict[str, Any]]]:
    """Return an image, its label map and its COCO annotations.

    Classes differ in colour as well as in shape, so that a model learns them in minutes.
    """
    blotches = rng.integers(0, 90, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(blotches).resize((size, size), Image.Resampling.BICUBIC)
    labels = Image.new("L", (size, size))
    placed: list[tuple[np.ndarray, float]] = []
    objects = []
    for _ in range(8):
        radius = rng.uniform(0.13, 0.2) * size
        centre = rng.uniform(radius, size - radius, 2)
        if any(
            np.linalg.norm(centre - other) < radius + other_radius for other, other_radius in placed
        ):
            continue
        placed.append((centre, radius))
        label = int(rng.integers(len(_CORNERS_BY_CLASS))) + 1
        corners = list(_CORNERS_BY_CLASS.values())[label - 1]
        angles = np.pi / 2 + (2 * np.arange(corners) + 1) * np.pi / corners + rng.uniform(-0.2, 0.2)
        points = (centre + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(1)
        outline = (points - 0.5).round().ravel().tolist()  # Pillow counts from pixel centres.
        colour = rng.integers(40, 140, 3)
        colour[label - 1] = rng.integers(170, 256)
        ImageDraw.Draw(image).polygon(outline, fill=tuple(colour.tolist()))
        ImageDraw.Draw(labels).polygon(outline, fill=label)
        objects.append(
            {
                "category_id": label,
                "bbox": [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()],
                "segmentation": [points.ravel().tolist()],
                "area": float(corners / 2 * radius**2 * np.sin(2 * np.pi / corners)),
                "iscrowd": 0,
            }
        )
    return image, labels, objects
