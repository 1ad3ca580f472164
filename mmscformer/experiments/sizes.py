"""Counts the parameters and MACs of a recorded run's backbone."""

import torch
from mmengine.registry import MODELS

from ..backbones.baseline import TimmBaseline
from ..backbones.registered import IFormer, SCFormer
from ..checkpoint.records import RunRecord, value_at
from ..inference.measure import count_macs, count_parameters
from .recipes import is_baseline

_SIDE = 224


def backbone_size(run: RunRecord) -> dict[str, int] | None:
    """Return ``parameters`` and ``macs`` without output norms, or None for an unknown backbone."""
    shape = dict(run.get("arch") or {})
    family = shape.pop("type", None)
    variant = shape.pop("name", None)
    if is_baseline(run):
        settings = value_at(run, "recipe.model.backbone")
        backbone = TimmBaseline(settings["model_name"], settings["out_strides"]).model
    elif family in (SCFormer.family, IFormer.family):
        backbone = MODELS.build(dict(type=family, arch=variant or shape, out_norm=False))
    else:
        return None
    backbone.eval()
    macs = count_macs(lambda: backbone(torch.zeros(1, 3, _SIDE, _SIDE)))
    return {"parameters": count_parameters(backbone), "macs": macs}
