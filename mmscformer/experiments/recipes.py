"""The paper's recipes, and the commands that run them."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..bundled import BUNDLED_DIR
from ..checkpoint.records import InitialWeights, RunRecord, value_at
from ..checkpoint.starter import starter_names
from ..engine.config import load_config
from ..engine.run_record import recipe_of
from ..errors import ConfigError
from ..fileio import PathLike

_IN1K = (1_281_167, 50_000)


@dataclass(frozen=True)
class Recipe:
    """A family of bundled configs.

    Attributes:
        name: The config's name, around a backbone's such as scformer_m.
        marks: Dotted keys of a run's recorded recipe, with the values that identify the family.
        samples: The sizes of the published training and validation sets, as they are read.
        starts_from_imagenet: Or else from random weights.
    """

    name: str
    marks: Mapping[str, str]
    samples: tuple[int, int] | None
    starts_from_imagenet: bool = True


IMAGENET = Recipe("{}_300e_in1k", {"model.type": "ImageClassifier"}, _IN1K, False)
DISTILLED = Recipe("{}_300e_in1k_distill", {"model.type": "HardDistilledClassifier"}, _IN1K, False)
# 1,021 of COCO's 118,287 training images have no object, and are left out.
MASK_RCNN = Recipe("maskrcnn_{}_1x_coco", {"model.type": "MaskRCNN"}, (117_266, 5_000))
SEMANTIC_FPN = Recipe("fpn_{}_40k_ade20k", {"model.decode_head.type": "FPNHead"}, (20_210, 2_000))
# The sets' sizes are not checked; another number of people shows as a change in the model.
SYSU = Recipe("agw_{}_sysu", {"model.type": "AGW", "data.train.type": "SYSUMM01"}, None)
LLCM = Recipe("agw_{}_llcm", {"model.type": "AGW", "data.train.type": "LLCM"}, None)
RECIPES = (IMAGENET, DISTILLED, MASK_RCNN, SEMANTIC_FPN, SYSU, LLCM)


def backbone_of(run: RunRecord) -> str:
    return f"{value_at(run, 'arch.type')}_{value_at(run, 'arch.name')}".lower()


def recipe_followed(run: RunRecord) -> Recipe | None:
    """Goes by the model, not by file names, so that a user's copy of a config counts too."""
    for recipe in RECIPES:
        if all(value_at(run["recipe"], key) == value for key, value in recipe.marks.items()):
            is_bundled = (BUNDLED_DIR / f"{recipe.name.format(backbone_of(run))}.py").exists()
            return recipe if is_bundled else None
    return None


@cache
def bundled_recipe(name: str) -> tuple[dict[str, Any], int]:
    """A bundled config's settings as a run records them, and its total batch."""
    cfg = load_config(BUNDLED_DIR / f"{name}.py")
    return recipe_of(cfg), cfg.auto_scale_lr.base_batch_size


def departures(run: RunRecord, recipe: Recipe) -> dict[str, str]:
    """For each of data, model, schedule, batch and initial weights that departs, how it does."""
    wanted, total_batch = bundled_recipe(recipe.name.format(backbone_of(run)))
    found = {part: _difference(run["recipe"].get(part), wanted[part], part) for part in wanted}
    samples = (run["samples"].get("train"), run["samples"].get("val"))
    if recipe.samples not in (None, samples):
        found["data"] = f"{samples} training and validation samples, not {recipe.samples}"
    if run["changed_on_resume"]:
        found["schedule"] = found["schedule"] or "the config or the data changed on a resume"
    if not run["finished"]:
        found["schedule"] = "the checkpoint is not the run's last"
    if run["total_batch"] != total_batch:
        found["batch"] = f"{run['total_batch']}, not {total_batch}"
    elif run["accumulate"] > 1 and "SyncBN" in str(wanted["model"]):
        found["batch"] = f"accumulated, so SyncBN saw {total_batch // run['accumulate']} images"
    found["initial weights"] = _initial_departure(run["initial_weights"], recipe)
    return {part: how for part, how in found.items() if how}


def _initial_departure(start: InitialWeights | None, recipe: Recipe) -> str | None:
    if not recipe.starts_from_imagenet:
        return start["source"] if start else None
    if start is None:
        return "random, not ImageNet's"
    source = recipe_followed(run) if (run := start["run"]) else None
    if not (run and source) or source not in (IMAGENET, DISTILLED):
        return f"{start['source']}, which is not from an ImageNet recipe"
    if parts := departures(run, source):
        return f"{start['source']}, whose run departs in {', '.join(parts)}"
    return None


def _difference(actual: object, wanted: object, place: str) -> str | None:
    """The first value that differs."""
    if isinstance(actual, list) and isinstance(wanted, list) and len(actual) == len(wanted):
        actual, wanted = dict(enumerate(actual)), dict(enumerate(wanted))
    if isinstance(actual, dict) and isinstance(wanted, dict):
        inner = (_difference(actual.get(k), wanted.get(k), f"{place}.{k}") for k in wanted | actual)
        return next(filter(None, inner), None)
    if actual == wanted:
        return None
    is_short = len(f"{actual}{wanted}") < 60
    return f"{place} is {actual}, not {wanted}" if is_short else f"{place} differs"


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
