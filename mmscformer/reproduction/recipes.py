"""The paper's recipes, and how a run departs from the one that it follows."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..config.reading import BUNDLED_DIR, load_config
from ..engine.run_record import recipe_of
from ..weights.records import InitialWeights, RunRecord, value_at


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


_IN1K = (1_281_167, 50_000)
IMAGENET = Recipe("{}_300e_in1k", {"model.type": "ImageClassifier"}, _IN1K, False)
DISTILLED = Recipe("{}_300e_in1k_distill", {"model.type": "HardDistilledClassifier"}, _IN1K, False)
# 1,021 of COCO's 118,287 training pictures have no object, and are left out.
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
        found["batch"] = f"accumulated, so SyncBN saw {total_batch // run['accumulate']} pictures"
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
