"""Fits a recipe's learning rate schedule to a run of another length."""

from collections.abc import Callable, Mapping
from typing import Any

from mmengine.config import Config

from .config_keys import ConfigKey

_WARM_UP_TYPES = ("LinearLR", "LinearMomentum", "QuadraticWarmupLR", "QuadraticWarmupMomentum")
_LENGTH_KEYS = ("T_max", "total_steps")


def outline_schedule(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config's ``max_epochs`` or ``max_iters``, and its ``milestones`` if it has some.

    A recipe's config repeats these as ``recipe_schedule``, so that a change can be detected.
    """
    loop = cfg.get("train_cfg") or {}
    outline = {key: loop[key] for key in ("max_epochs", "max_iters") if loop.get(key)}
    for scheduler in _schedulers(cfg):
        if "milestones" in scheduler:
            outline["milestones"] = list(scheduler["milestones"])
    return outline


def fit_schedule(cfg: Config) -> str | None:
    """Scale the recipe's schedule to the run's length, in place.

    Warm-up keeps its length. Milestones and ends that the user has changed are left alone.

    Returns:
        A description of the change, or None if nothing changed.
    """
    recipe = ConfigKey.RECIPE_SCHEDULE.get(cfg) or {}
    by_epoch = "max_epochs" in recipe
    length_key = "max_epochs" if by_epoch else "max_iters"
    old, new = recipe.get(length_key), outline_schedule(cfg).get(length_key)
    if not old or not new or old == new:
        return None
    schedulers = [dict(scheduler) for scheduler in _schedulers(cfg)]
    in_unit = [item for item in schedulers if item.get("by_epoch", True) == by_epoch]
    warm_up = max([item["end"] for item in in_unit if _is_warm_up(item, old)], default=0)

    def scaled(position: int) -> int:
        return position if position <= warm_up else max(1, round(position * new / old))

    ends_with_recipe = any(_ends_at(scheduler, old) for scheduler in in_unit)
    for scheduler in in_unit:
        if list(scheduler.get("milestones", [None])) == recipe.get("milestones"):
            scheduler["milestones"] = [scaled(step) for step in scheduler["milestones"]]
        if ends_with_recipe:
            _move_ends(scheduler, old, scaled)
        if scheduler.get("begin", 0) >= scheduler.get("end", new):
            return None  # The run ends during its warm-up, so it is only a trial.
    if schedulers == _schedulers(cfg):
        return None
    cfg.param_scheduler = schedulers
    cfg.recipe_schedule = outline_schedule(cfg)
    unit = "epochs" if by_epoch else "iterations"
    message = f"The recipe's schedule of {old:,} {unit} is scaled to this run's {new:,}"
    milestones = cfg.recipe_schedule.get("milestones")
    return f"{message}, with milestones at {milestones}." if milestones else f"{message}."


def _schedulers(cfg: Mapping[str, Any]) -> list[Any]:
    """Return the schedulers' configs, or none if there is a list for each of several optimisers."""
    given = cfg.get("param_scheduler") or []
    if isinstance(given, Mapping):
        return [given] if "type" in given else []
    return list(given)


def _ends_at(scheduler: Mapping[str, Any], length: int) -> bool:
    if "end" in scheduler:
        return scheduler["end"] == length
    return any(scheduler.get(key) == length for key in _LENGTH_KEYS)


def _is_warm_up(scheduler: Mapping[str, Any], length: int) -> bool:
    is_rising = str(scheduler["type"]).endswith(_WARM_UP_TYPES)
    return is_rising and not scheduler.get("begin") and scheduler.get("end", length) < length


def _move_ends(scheduler: dict[str, Any], length: int, scaled: Callable[[int], int]) -> None:
    begin, end = scheduler.get("begin", 0), scheduler.get("end", length)
    for key in ("begin", "end"):
        if key in scheduler:
            scheduler[key] = scaled(scheduler[key])
    for key in _LENGTH_KEYS:
        if scheduler.get(key) == end - begin:
            scheduler[key] = scaled(end) - scaled(begin)
