"""Learning rates that fall from the heads down to the stem."""

import math
from collections.abc import Mapping
from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from ..errors import ConfigError

# mmdet's and mmseg's know their own backbones by name, and raise NotImplementedError for others.
_STOCK_CONSTRUCTORS = ("LearningRateDecayOptimizerConstructor", "LayerDecayOptimizerConstructor")
_NOT_DECAYED = ("temperature", "pos_embed")


def is_stock_layer_decay(optim_wrapper: Mapping[str, Any]) -> bool:
    constructor = optim_wrapper.get("constructor")
    name = str(getattr(constructor, "__name__", constructor))
    return name.rpartition(".")[2] in _STOCK_CONSTRUCTORS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class StagedLayerDecay(DefaultOptimWrapperConstructor):
    """The toolboxes' layer-wise decay, for SCFormer and IFormer. Only matrices get weight decay.

    Beside mmengine's own keys, ``paramwise_cfg`` takes:
        decay_rate: Each layer's rate over the next one's. ``layer_decay_rate`` is the same.
        decay_type: 'layer_wise' (the default), or 'stage_wise' for one rate in each stage.
        num_layers: Between the stem and the heads; by default the blocks, or the stages. Blocks
            are spread evenly over them, and stages take the first four.
    """

    def __init__(
        self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None
    ) -> None:
        super().__init__(optim_wrapper_cfg, paramwise_cfg)
        settings = self.paramwise_cfg
        self.rate = settings.get("decay_rate", settings.get("layer_decay_rate"))
        self.kind = settings.get("decay_type", "layer_wise")
        self.layers = settings.get("num_layers")
        if not (isinstance(self.rate, int | float) and 0 < self.rate <= 1):
            raise ConfigError(f"paramwise_cfg.decay_rate must be in (0, 1], not {self.rate!r}.")
        if self.kind not in ("layer_wise", "layer_wise_vit", "stage_wise"):
            raise ConfigError(
                f"decay_type must be 'layer_wise' or 'stage_wise', not {self.kind!r}."
            )
        fewest = 4 if self.kind == "stage_wise" else 1
        if self.layers is not None and not (isinstance(self.layers, int) and self.layers >= fewest):
            raise ConfigError(f"num_layers must be {fewest} or more, not {self.layers!r}.")

    def add_params(
        self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:  # The parent calls this again for each child.
            return
        places = {
            parameter: (backbone, key)
            for backbone in module.modules()
            if hasattr(backbone, "stage_of")
            for key, parameter in backbone.named_parameters()
        }
        if not places:
            raise ConfigError("StagedLayerDecay found no SCFormer or IFormer in the model.")
        for group in params:
            (parameter,) = group["params"]
            backbone, key = places.get(parameter, (None, ""))
            if parameter.ndim <= 1 or any(word in key for word in _NOT_DECAYED):
                group["weight_decay"] = 0.0
            below = self._layers_below_heads(backbone, key) if backbone else 0
            group["lr"] = group.get("lr", self.base_lr) * self.rate**below

    def _layers_below_heads(self, backbone: Any, key: str) -> int:
        if (stage := backbone.stage_of(key)) is None:
            return 0
        if self.kind == "stage_wise":
            return (self.layers or backbone.num_stages) - stage
        depth, count = backbone.get_layer_depth(key)
        layers = self.layers or count - 2
        return layers + 1 - math.ceil(depth * layers / (count - 2))
