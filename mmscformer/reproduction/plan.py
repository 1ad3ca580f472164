"""The commands that reproduce the dense-prediction table."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path

from ..errors import ConfigError
from ..files import PathLike
from ..weights.starter import starter_names
from .recipes import IMAGENET, MASK_RCNN, SEMANTIC_FPN, Recipe, bundled_recipe

# By the weights that the dense runs start from: what that gives, and the recipes to train.
_PLANS = {
    "imagenet": ("the paper's own way, through ImageNet", (IMAGENET, MASK_RCNN, SEMANTIC_FPN)),
    "starter": ("the dense runs alone; expect less than the paper", (MASK_RCNN, SEMANTIC_FPN)),
}
_TITLES = {
    IMAGENET.name: "ImageNet-1K, which you put in data/imagenet",
    MASK_RCNN.name: "Mask R-CNN on COCO",
    SEMANTIC_FPN.name: "Semantic FPN on ADE20K",
}


def plan_table(
    gpus: int,
    archs: Sequence[str] = ("m", "ml", "l"),
    work_root: PathLike = "work_dirs",
    weights: str = "imagenet",
) -> list[str]:
    """The lines of a shell script. Every run keeps its recipe's total batch, and can be resumed.

    Args:
        gpus: On the one machine. A run uses fewer if that is needed to divide its batch.
        archs: The variants.
        work_root: The folder for the work directories.
        weights: What the dense runs start from: 'imagenet', which is trained first, or 'starter'.
    """
    if gpus < 1:
        raise ConfigError(f"The number of GPUs must be 1 or more, not {gpus}.")
    if weights not in _PLANS:
        raise ConfigError(f"weights must be {' or '.join(_PLANS)}, not {weights!r}.")
    backbones = [f"scformer_{arch}" for arch in archs]
    if weights == "starter" and (lacking := [b for b in backbones if b not in starter_names()]):
        raise ConfigError(
            f"There are no starter weights for {', '.join(lacking)}. Choose others with --arch; "
            f"these have some: {', '.join(starter_names())}."
        )
    root = Path(work_root)

    def train(recipe: Recipe, backbone: str) -> str:
        name = recipe.name.format(backbone)
        _, total_batch = bundled_recipe(name)
        processes = max(n for n in range(1, gpus + 1) if total_batch % n == 0)
        folder = root / (f"{name}_starter" if weights == "starter" else name)
        words = ["mmscformer", "train", name, "--work-dir", str(folder), "--resume"]
        if processes > 1:
            words += ["--gpus", str(processes)]
        if recipe.starts_from_imagenet and weights == "imagenet":
            words += ["--pretrained", str(root / IMAGENET.name.format(backbone) / "epoch_300.pth")]
        return shlex.join(words)

    lines = [f"# `mmscformer table --plan` has two plans. This is that of --weights {weights}."]
    for name, (about, recipes) in _PLANS.items():
        lines.append(f"#   --weights {name}: {about}. {_cost(recipes, backbones)}.")
    lines += ["set -e", "mmscformer download coco", "mmscformer download ade20k"]
    for recipe in _PLANS[weights][1]:
        lines.append(f"# {_TITLES[recipe.name]}. {_cost([recipe], backbones)}.")
        lines += [train(recipe, backbone) for backbone in backbones]
    latency = ["mmscformer", "benchmark", *backbones, "--peers", "--size", "512", "--batch", "32"]
    return [
        *lines,
        "# Latency, on one idle GPU",
        shlex.join([*latency, "--out-dir", str(root / "latency")]),
        "# The tables",
        shlex.join(["mmscformer", "table", str(root), "--out", str(root / "tables.md")]),
    ]


def _cost(recipes: Sequence[Recipe], backbones: Sequence[str]) -> str:
    steps = images = 0
    for recipe in recipes:
        for backbone in backbones:
            settings, total_batch = bundled_recipe(recipe.name.format(backbone))
            length = settings["schedule"]["max_iters"]
            if length is None and recipe.samples:
                # The ImageNet loader drops an epoch's incomplete last batch.
                rounded = math.floor if recipe is IMAGENET else math.ceil
                epoch = rounded(recipe.samples[0] / total_batch)
                length = settings["schedule"]["max_epochs"] * epoch
            steps, images = steps + length, images + length * total_batch
    runs = len(recipes) * len(backbones)
    return f"{runs} run(s), {steps:,} steps, {images / 1e6:,.1f} million images"
