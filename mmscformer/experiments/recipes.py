"""The paper's recipes: how a run departs from them, and the commands that reproduce them."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..backbones.baseline import TimmBaseline
from ..backbones.scformer import SCFORMER_VARIANTS
from ..bundled import BUNDLED_DIR
from ..checkpoint.reading import Checkpoint
from ..checkpoint.records import InitialWeightsRecord, RunRecord, value_at
from ..checkpoint.starter import STARTER, starter_file, starter_names
from ..engine.config import bundled_configs, load_config
from ..engine.run_record import recipe_of
from ..errors import ConfigError
from ..fileio import PathLike
from ..text import shell_command

_IN1K_SIZES = (1_281_167, 50_000)
# 1,021 of COCO's 118,287 training images have no object, and are left out.
_COCO_SIZES = (117_266, 5_000)
_ADE20K_SIZES = (20_210, 2_000)
_REFERENCE_BACKBONE = "scformer_l"  # Every recipe has a config for it.


@dataclass(frozen=True)
class Recipe:
    """A family of bundled configs.

    Attributes:
        name: The configs' name, with {} for a backbone such as scformer_m.
        signature: Dotted keys of a run's recorded recipe, with the values that identify the family.
        samples: The sizes of the published training and validation sets, after loading.
        starts_from_imagenet: Whether it starts from ImageNet weights, and not random ones.
    """

    name: str
    signature: Mapping[str, object]
    samples: tuple[int, int] | None
    starts_from_imagenet: bool = True


IMAGENET = Recipe("{}_300e_in1k", {"model.type": "ImageClassifier"}, _IN1K_SIZES, False)
DISTILLED = Recipe(
    "{}_300e_in1k_distill", {"model.type": "HardDistilledClassifier"}, _IN1K_SIZES, False
)
MASK_RCNN = Recipe("maskrcnn_{}_1x_coco", {"model.type": "MaskRCNN"}, _COCO_SIZES)
MASK_RCNN_3X = Recipe(
    "maskrcnn_{}_3x_coco", {"model.type": "MaskRCNN", "schedule.max_epochs": 36}, _COCO_SIZES
)
RETINANET = Recipe("retinanet_{}_1x_coco", {"model.type": "RetinaNet"}, _COCO_SIZES)
CASCADE = Recipe("cascade_maskrcnn_{}_3x_coco", {"model.type": "CascadeRCNN"}, _COCO_SIZES)
UPERNET = Recipe("upernet_{}_160k_ade20k", {"model.decode_head.type": "UPerHead"}, _ADE20K_SIZES)
SEMANTIC_FPN = Recipe("fpn_{}_40k_ade20k", {"model.decode_head.type": "FPNHead"}, _ADE20K_SIZES)
# The datasets' sizes are not checked. A different number of identities shows as a model change.
SYSU = Recipe("agw_{}_sysu", {"model.type": "AGW", "data.train.type": "SYSUMM01"}, None)
LLCM = Recipe("agw_{}_llcm", {"model.type": "AGW", "data.train.type": "LLCM"}, None)
# A run follows the first that it matches.
RECIPES = (
    IMAGENET,
    DISTILLED,
    MASK_RCNN_3X,
    MASK_RCNN,
    RETINANET,
    CASCADE,
    SEMANTIC_FPN,
    UPERNET,
    SYSU,
    LLCM,
)

# The distillation that ``--weights distilled`` plans.
_TEACHER = "convnext_tiny.in12k_ft_in1k"
_DISTILLATION_STEPS, _DISTILLATION_BATCH = 100_000, 128
_COCO_IMAGES = "data/coco/train2017"
_MIN_IMAGES = 100_000  # COCO's training set has a few more.
_INHERITING_ARCHS = ("l", "ml")  # The others are narrower than the teacher.

# For each choice of initial weights for the dense runs: a description, and the recipes to train.
_PLANS = {
    "imagenet": ("pretrain on ImageNet, as the paper does", (IMAGENET, MASK_RCNN, SEMANTIC_FPN)),
    "distilled": ("distil ConvNeXt-T in place of that pretraining", (MASK_RCNN, SEMANTIC_FPN)),
    "starter": ("only the dense runs; expect scores below the paper's", (MASK_RCNN, SEMANTIC_FPN)),
}
_TITLES = {
    IMAGENET.name: "ImageNet-1K, which you put in data/imagenet",
    MASK_RCNN.name: "Mask R-CNN on COCO",
    SEMANTIC_FPN.name: "Semantic FPN on ADE20K",
}


def is_baseline(run: RunRecord) -> bool:
    return value_at(run, "recipe.model.backbone.type") == TimmBaseline.__name__


def backbone_of(run: RunRecord) -> str | None:
    """Return a name such as scformer_m or resnet50, or None for a custom or another backbone."""
    if is_baseline(run):
        return value_at(run, "recipe.model.backbone.model_name")
    variant = value_at(run, "arch.name")
    return variant and f"{value_at(run, 'arch.type')}_{variant}".lower()


def recipe_followed(run: RunRecord) -> Recipe | None:
    """Return the run's recipe, or None if it follows none.

    It is matched by model, not by file name, so that a user's copy of a config counts too.
    """
    for recipe in RECIPES:
        if all(value_at(run["recipe"], key) == value for key, value in recipe.signature.items()):
            return recipe if backbone_of(run) else None
    return None


@cache
def bundled_recipe(name: str) -> tuple[dict[str, Any], int]:
    """Return a bundled config's settings as a run records them, and its total batch size."""
    cfg = load_config(BUNDLED_DIR / f"{name}.py")
    return recipe_of(cfg), cfg.auto_scale_lr.base_batch_size


def departures(run: RunRecord, recipe: Recipe) -> dict[str, str]:
    """Return how the run differs from the recipe in data, model, schedule, batch and weights."""
    name = recipe.name.format(backbone_of(run))
    if is_baseline(run) or name not in bundled_configs():
        expected, total_batch = bundled_recipe(recipe.name.format(_REFERENCE_BACKBONE))
        expected = _with_backbone_of(run, expected)
    else:
        expected, total_batch = bundled_recipe(name)
    found = {
        part: _first_difference(run["recipe"].get(part), expected[part], part) for part in expected
    }
    samples = (run["samples"].get("train"), run["samples"].get("val"))
    if recipe.samples not in (None, samples):
        found["data"] = f"{samples} training and validation samples, not {recipe.samples}"
    if run["changed_on_resume"]:
        found["schedule"] = found["schedule"] or "the config or the data changed on a resume"
    if not run["finished"]:
        found["schedule"] = "the checkpoint is not the run's last"
    if run["total_batch"] != total_batch:
        found["batch"] = f"{run['total_batch']}, not {total_batch}"
    elif run.get("frozen_statistics"):
        found["batch"] = "small, so the backbone's BatchNorms kept their pre-trained statistics"
    elif run["accumulate"] > 1 and "SyncBN" in str(expected["model"]):
        found["batch"] = f"accumulated, so SyncBN saw {total_batch // run['accumulate']} images"
    if not (is_baseline(run) and _is_published_model(run["initial_weights"])):
        found["initial weights"] = _initial_departure(run["initial_weights"], recipe)
    return {part: how for part, how in found.items() if how}


def _with_backbone_of(run: RunRecord, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of a recipe's settings, with the run's values where the backbone decides."""
    settings = copy.deepcopy(settings)
    keys = [f"backbone.{key}" for key in ("type", "arch", "model_name", "out_strides")]
    keys += [f"{part}.in_channels" for part in ("neck", "decode_head", "auxiliary_head")]
    if is_baseline(run):
        keys += ["data_preprocessor.mean", "data_preprocessor.std"]
    for key in keys:
        part, name = key.split(".")
        if settings["model"].get(part):
            settings["model"][part][name] = value_at(run, f"recipe.model.{key}")
    return settings


def _is_published_model(start: InitialWeightsRecord | None) -> bool:
    """Return whether a baseline began with timm's weights from ImageNet-1K alone."""
    return (
        start is not None
        and re.fullmatch(r"\w+\.(?!.*(in\d\dk|ft_))\w+_in1k", start["source"]) is not None
    )


def _initial_departure(start: InitialWeightsRecord | None, recipe: Recipe) -> str | None:
    if not recipe.starts_from_imagenet:
        return start["source"] if start else None
    if start is None:
        return "random, not ImageNet's"
    run = start["run"]
    source = recipe_followed(run) if run else None
    if not (run and source) or source not in (IMAGENET, DISTILLED):
        return f"{start['source']}, which is not from an ImageNet recipe"
    parts = departures(run, source)
    if parts:
        return f"{start['source']}, whose run departs in {', '.join(parts)}"
    return None


class SubstituteWeights(NamedTuple):
    """Initial weights that stand in for ImageNet's, and whose runs have a table of their own.

    Attributes:
        name: 'starter' or 'distilled', as for ``plan_table``.
        departure: How they differ from that plan's weights, if they do.
        origin: How they were made, where the name does not say.
    """

    name: str
    departure: str | None = None
    origin: str | None = None


def substitute_weights(run: RunRecord) -> SubstituteWeights | None:
    """Describe the run's initial weights, if they are starter weights or from ``warm-start``."""
    start, arch = run["initial_weights"], run["arch"]
    if start is None or arch is None:
        return None
    if "digest" in start and backbone_of(run) in starter_names():
        bundled = Checkpoint.read(starter_file(arch))
        if start["digest"] == bundled.digest:
            return SubstituteWeights("starter")
    if start["source"] == STARTER:
        differ = "differ" if "digest" in start else "may differ"
        return SubstituteWeights(
            "starter", f"another release's starter weights, which {differ} from this one's"
        )
    if "warm_start" not in start:
        return None
    record = start["warm_start"]
    teacher, images, steps = record["teacher"], record["pictures"], record.get("steps")
    length = f"{steps:,} steps" if steps else "part of a run"  # Only the final file has a length.
    origin = f"distilled from {teacher} on {images:,} images, for {length}"
    if teacher == _TEACHER and steps == _DISTILLATION_STEPS and images >= _MIN_IMAGES:
        return SubstituteWeights("distilled", origin=origin)
    return SubstituteWeights("distilled", departure=origin)


def _first_difference(actual: object, expected: object, key_path: str) -> str | None:
    """Describe the first nested value that differs, or return None if they are equal."""
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(actual, dict) and isinstance(expected, dict):
        inner = (
            _first_difference(actual.get(k), expected.get(k), f"{key_path}.{k}")
            for k in expected | actual
        )
        return next(filter(None, inner), None)
    if actual == expected:
        return None
    is_short = len(f"{actual}{expected}") < 60
    return f"{key_path} is {actual}, not {expected}" if is_short else f"{key_path} differs"


def plan_table(
    gpus: int,
    archs: Sequence[str] = ("m", "ml", "l"),
    work_root: PathLike = "work_dirs",
    weights: str = "imagenet",
    images: PathLike | None = None,
) -> list[str]:
    """Return the lines of a shell script that reproduces the paper's tables.

    Every run keeps its recipe's total batch size, and can be resumed.

    Args:
        gpus: The number of GPUs, on one machine. A run uses fewer if that is needed to divide
            its batch evenly.
        archs: The SCFormer variants.
        work_root: The folder for the work directories.
        weights: The dense runs' initial weights: 'imagenet' or 'distilled', which are trained
            first, or 'starter'.
        images: For 'distilled', the folder of images to distil on. By default COCO's training set.
    """
    if gpus < 1:
        raise ConfigError(f"The number of GPUs must be 1 or more, not {gpus}.")
    if weights not in _PLANS:
        raise ConfigError(f"weights must be one of {', '.join(_PLANS)}, not {weights!r}.")
    if images is not None and weights != "distilled":
        raise ConfigError("--images names the images to distil on. Add --weights distilled.")
    backbones = [f"scformer_{arch}" for arch in archs]
    missing = [name for name in backbones if name not in starter_names()]
    if weights == "starter" and missing:
        raise ConfigError(
            f"There are no starter weights for {', '.join(missing)}. Choose others with --arch; "
            f"these have some: {', '.join(starter_names())}."
        )
    root = Path(work_root)

    def train(recipe: Recipe, backbone: str) -> str:
        name = recipe.name.format(backbone)
        _, total_batch = bundled_recipe(name)
        processes = _num_processes(gpus, total_batch)
        folder = root / (name if weights == "imagenet" else f"{name}_{weights}")
        words = ["mmscformer", "train", name, "--work-dir", str(folder), "--resume"]
        if processes > 1:
            words += ["--gpus", str(processes)]
        if recipe.starts_from_imagenet and weights == "imagenet":
            words += ["--pretrained", str(root / IMAGENET.name.format(backbone) / "epoch_300.pth")]
        elif weights == "distilled":
            words += ["--pretrained", str(_distilled_file(root, backbone))]
        return shell_command(words)

    students = _students(archs)
    lines = [f"# `mmscformer table --plan` has three plans. This one is for --weights {weights}."]
    for name, (about, recipes) in _PLANS.items():
        cost = _describe_cost(recipes, backbones, len(students) if name == "distilled" else 0)
        lines.append(f"#   --weights {name}: {about}. {cost}.")
    lines += ["set -e", "mmscformer download coco", "mmscformer download ade20k"]
    if weights == "distilled":
        lines.append(f"# Distillation. {_describe_cost([], [], len(students))}.")
        for arch, source in students.items():
            lines.append(_distillation_command(arch, source, images or _COCO_IMAGES, gpus, root))
    for recipe in _PLANS[weights][1]:
        lines.append(f"# {_TITLES[recipe.name]}. {_describe_cost([recipe], backbones)}.")
        lines += [train(recipe, backbone) for backbone in backbones]
    latency = ["mmscformer", "benchmark", *backbones, "--peers", "--size", "512", "--batch", "32"]
    return [
        *lines,
        "# Latency, on one idle GPU",
        shell_command([*latency, "--out-dir", str(root / "latency")]),
        "# The tables",
        shell_command(["mmscformer", "table", str(root), "--out", str(root / "tables.md")]),
    ]


def _num_processes(gpus: int, total_batch: int) -> int:
    return max(n for n in range(1, gpus + 1) if total_batch % n == 0)


def _students(archs: Sequence[str]) -> dict[str, str | None]:
    """Map each variant to distil, in order, to the larger one that it is cut from, if any."""
    by_size = list(SCFORMER_VARIANTS)
    students: dict[str, str | None] = {}

    def add(arch: str) -> None:
        if arch not in by_size:
            raise ConfigError(f"The variants are {', '.join(by_size)}, not {arch!r}.")
        source = None
        if arch not in _INHERITING_ARCHS:
            source = by_size[by_size.index(arch) + 1]
            add(source)
        students[arch] = source

    for arch in archs:
        add(arch)
    return students


def _distilled_file(root: Path, backbone: str) -> Path:
    return root / f"{backbone}_distilled.pth"


def _distillation_command(
    arch: str, source: str | None, images: PathLike, gpus: int, root: Path
) -> str:
    output = _distilled_file(root, f"scformer_{arch}")
    # BatchNorm needs two crops in each process.
    processes = _num_processes(min(gpus, _DISTILLATION_BATCH // 2), _DISTILLATION_BATCH)
    words = ["mmscformer", "warm-start", "--arch", arch, "--images", str(images)]
    if source:
        words += ["--from", str(_distilled_file(root, f"scformer_{source}"))]
    words += ["--teacher", _TEACHER, "--steps", str(_DISTILLATION_STEPS)]
    words += ["--batch-size", str(_DISTILLATION_BATCH // processes), "--amp"]
    if processes > 1:
        words += ["--gpus", str(processes)]
    # When the script is run again, a finished run writes its file once more.
    words += ["--work-dir", str(output.with_suffix("")), "--resume", "--force", "-o", str(output)]
    return shell_command(words)


def _describe_cost(
    recipes: Sequence[Recipe], backbones: Sequence[str], distillations: int = 0
) -> str:
    steps = distillations * _DISTILLATION_STEPS
    images = steps * _DISTILLATION_BATCH
    for recipe in recipes:
        for backbone in backbones:
            settings, total_batch = bundled_recipe(recipe.name.format(backbone))
            length = settings["schedule"]["max_iters"]
            if length is None and recipe.samples:
                # The ImageNet loader drops an epoch's incomplete last batch.
                rounded = math.floor if recipe is IMAGENET else math.ceil
                steps_per_epoch = rounded(recipe.samples[0] / total_batch)
                length = settings["schedule"]["max_epochs"] * steps_per_epoch
            steps += length
            images += length * total_batch
    runs = distillations + len(recipes) * len(backbones)
    return f"{runs} run(s), {steps:,} steps, {images / 1e6:,.1f} million images"
