"""Any timm model as a backbone, to compare ours with under the same recipe.

The toolboxes' own wrappers pass on NHWC feature maps as they are, download weights even for
testing, and lose the activations inside timm's BatchNorms when those become SyncBN.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.dist import is_distributed
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import device  # Importing that module can import this one, through mmengine.
from ..checkpoint.load_timm import load_timm_model
from ..checkpoint.records import InitialWeightsRecord
from ..errors import ConfigError
from ..extras import require
from .arguments import InitCfg, split_init_cfg
from .iformer import ChannelLayerNorm


@MODELS.register_module()
class TimmBaseline(nn.Module):
    """Maps (B, in_channels, H, W) to a tuple of contiguous NCHW feature maps.

    Each output passes through a LayerNorm, as in those networks' own detectors, except a ResNet's.

    Args:
        model_name: A timm architecture, without a tag.
        out_strides: The strides of the feature maps to return.
        in_channels: Channels of the input.
        drop_path_rate: Stochastic depth, as the model defines it.
        norm_cfg: ``dict(type='SyncBN')`` synchronises its BatchNorms over several GPUs.
        norm_eval: Whether BatchNorms keep their statistics fixed during training.
        with_cp: Whether to use the model's gradient checkpointing.
        init_cfg: ``dict(type='Pretrained', checkpoint=...)``, with a timm name, a folder
            downloaded from the hub, or NAME=FILE.
    """

    def __init__(
        self,
        model_name: str,
        out_strides: Sequence[int] = (4, 8, 16, 32),
        in_channels: int = 3,
        drop_path_rate: float = 0.0,
        norm_cfg: Mapping[str, Any] | None = None,
        norm_eval: bool = False,
        with_cp: bool = False,
        init_cfg: InitCfg = None,
    ) -> None:
        super().__init__()
        timm = require("timm")
        # A stored config may name it, so it must not be able to name a repository or a folder.
        if not model_name.isidentifier() or not timm.is_model(model_name):
            raise ConfigError(f"{model_name!r} is not an architecture of timm's.")
        self._options: dict[str, Any] = dict(features_only=True, in_chans=in_channels)
        if drop_path_rate:
            self._options["drop_path_rate"] = drop_path_rate
        if model_name.startswith("swin"):
            self._options["strict_img_size"] = False
        self._options["out_indices"] = _indices_of(model_name, out_strides, self._options)
        self.model = timm.create_model(model_name, **self._options)
        if (
            (norm_cfg or {}).get("type") == "SyncBN"
            and is_distributed()
            and device.device_type() == "cuda"
        ):
            self.model = timm.layers.convert_sync_batchnorm(self.model)
        if with_cp:
            self.model.set_grad_checkpointing()
        self.model_name = model_name
        self.in_channels = in_channels
        self.out_strides = tuple(out_strides)
        self.out_channels = tuple(self.model.feature_info.channels())
        is_resnet = timm.models.model_entrypoint(model_name).__module__.endswith(".resnet")
        norm_layer = nn.Identity if is_resnet else ChannelLayerNorm
        self.out_norms = nn.ModuleList(norm_layer(width) for width in self.out_channels)
        self.norm_eval = norm_eval
        self.with_cp = with_cp
        self.init_cfg = copy.deepcopy(init_cfg)
        self.is_init = False
        self.has_loaded_weights = False
        self.initial_weights: InitialWeightsRecord | None = None

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        is_nhwc = str(getattr(self.model, "output_fmt", "")).endswith("NHWC")
        outputs = []
        for norm, feature_map in zip(self.out_norms, self.model(x), strict=True):
            if is_nhwc:
                feature_map = feature_map.permute(0, 3, 1, 2)
            outputs.append(norm(feature_map).contiguous())
        return tuple(outputs)

    def train(self, mode: bool = True) -> "TimmBaseline":
        super().train(mode)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def init_weights(self) -> None:
        """Load the weights that ``init_cfg`` names, once."""
        pretrained, _ = split_init_cfg(self.init_cfg)
        if pretrained and not self.is_init:
            source = str(pretrained["checkpoint"])
            self.model.load_state_dict(load_timm_model(source, **self._options).state_dict())
            self.has_loaded_weights = True
            self.initial_weights = {"source": source, "run": None}
        self.is_init = True

    def _load_from_state_dict(
        self, state_dict: Mapping[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        self.has_loaded_weights |= any(key.startswith(f"{prefix}model.") for key in state_dict)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _indices_of(name: str, strides: Sequence[int], options: Mapping[str, Any]) -> list[int]:
    """Return the index of the model's deepest feature map at each of these strides."""
    try:
        with torch.random.fork_rng(devices=[]):
            model = require("timm").create_model(name, **options)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"timm's {name} cannot be a backbone: {error}") from error
    reductions = [level["reduction"] for level in model.feature_info.info]
    index_by_stride = {stride: index for index, stride in enumerate(reductions)}
    if not set(strides) <= set(reductions) or len(set(strides)) < len(strides):
        raise ConfigError(
            f"timm's {name} has feature maps at strides {sorted(index_by_stride)}, and the model "
            f"needs {list(strides)}. Choose a network with a feature pyramid."
        )
    return [index_by_stride[stride] for stride in strides]
