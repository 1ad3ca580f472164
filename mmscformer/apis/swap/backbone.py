"""Finds and measures a model's backbone, and fits the neck and heads to the new one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from torch import Tensor

from ...backbones.registered import StagedBackbone
from ...backbones.scformer import STRIDES
from ...errors import ConfigError
from .source import Settings, as_list, dicts_in, plain_copy, type_of

# Module types that rule out a swap, and the reason for each.
_UNSUPPORTED = {
    "UNet": "is encoder and decoder in one, and its head needs a full-resolution feature map",
    "TridentResNet": "runs three dilated branches of its last stage, which the heads expect",
    "RFP": "feeds the pyramid back into the stages of a second ResNet",
    "ICNet": "calls a ResNet's layers one by one, on images of two sizes",
    "ResLayer": "is the ResNet's own last stage, run on each RoI; choose a config with an FPN",
    "Detectron2Wrapper": "is built by detectron2, which cannot build our backbones",
    "VPD": "is a diffusion model that also reads text",
    "MultimodalEncoderDecoder": "needs CLIP's image encoder, to match its text encoder",
    **dict.fromkeys(["DDRNet", "PIDNet"], "has parallel branches, which its head is built for"),
    **dict.fromkeys(
        ["ByteTrack", "DeepSORT", "OCSORT", "StrongSORT"],
        "tracks what a separate detector finds; swap and train that detector's own config",
    ),
}
# Necks that turn a plain ViT's single-scale features into a pyramid. Our backbones return one.
_PYRAMID_NECKS = ("Feature2Pyramid", "MultiLevelNeck")
# Backbones that wrap an ordinary backbone, given as ``backbone_cfg``.
_WRAPPERS = ("BiSeNetV1", "STDCContextPathNet")
_PROBE_SIZE = 128


@dataclass(frozen=True)
class FeatureInfo:
    widths: list[int]
    strides: list[int]


@dataclass(frozen=True)
class BackboneSlot:
    """The location of the backbone in a config.

    Attributes:
        path: The dotted path of ``model``.
        model: The model that owns the backbone, neck and heads. It may be nested in another model.
    """

    path: str
    model: Settings

    @property
    def wrapper(self) -> Settings | None:
        outer = self.model["backbone"]
        return outer if type_of(outer) in _WRAPPERS else None

    @property
    def backbone(self) -> Settings:
        return self.wrapper["backbone_cfg"] if self.wrapper else self.model["backbone"]

    @property
    def in_channels(self) -> int:
        return self.backbone.get("in_channels") or self.backbone.get("in_chans") or 3

    def replace_backbone(self, backbone: Settings) -> None:
        if self.wrapper:
            self.wrapper["backbone_cfg"] = backbone
        else:
            self.model["backbone"] = backbone


def find_backbone(model: Settings) -> BackboneSlot:
    for path, part in dicts_in(model, "model"):
        name = type_of(part)
        if name in _UNSUPPORTED:
            raise ConfigError(f"{name} ({path}) {_UNSUPPORTED[name]}.")
    for path, holder in (("model", model), ("model.detector", model.get("detector"))):
        if isinstance(holder, dict) and isinstance(holder.get("backbone"), dict):
            return BackboneSlot(path, holder)
    raise ConfigError(f"its {type_of(model)} has no `backbone` to replace.")


class Probe:
    """Runs the parts of a model, with random weights, on two small images."""

    def __init__(self, slot: BackboneSlot) -> None:
        self.side = _PROBE_SIZE
        if type_of(slot.backbone) in ("BEiT", "MAE"):  # These need a fixed input size.
            self.side = as_list(slot.backbone.get("img_size", 224))[0]
        self.images = torch.randn(2, slot.in_channels, self.side, self.side)

    @torch.no_grad()
    def run(self, parts: Sequence[Settings], maps: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Run ``parts`` in sequence on ``maps``, or on the images, and return the feature maps."""
        x: Any = self.images if maps is None else tuple(maps)
        for settings in parts:
            part = revert_sync_batchnorm(MODELS.build(without_weights(settings)))
            part.train()  # Some modules return their auxiliary outputs only in training mode.
            x = part(x)
        return list(x) if isinstance(x, list | tuple) else [x]

    def measure(self, maps: Sequence[Tensor], name: str) -> FeatureInfo:
        if not all(isinstance(x, Tensor) and x.ndim == 4 for x in maps):
            raise ConfigError(
                f"{name} gives its head more than feature maps, such as class tokens."
            )
        strides = [2 ** round(math.log2(self.side / x.shape[2])) for x in maps]
        return FeatureInfo(_widths(maps), strides)


def has_pretrained_init(settings: Settings) -> bool:
    return any(type_of(init) == "Pretrained" for init in as_list(settings.get("init_cfg")))


def without_weights(settings: Settings) -> Settings:
    """Return a copy that loads no pretrained weights, so that building it downloads nothing."""
    settings = plain_copy(settings)
    for _, part in dicts_in(settings, ""):
        if has_pretrained_init(part):
            part["init_cfg"] = None
        for key in ("pretrained", "teacher_ckpt"):
            if part.get(key):
                part[key] = False if part[key] is True else None
    return settings


def is_pyramid_neck(neck: object) -> bool:
    return isinstance(neck, dict) and type_of(neck) in _PYRAMID_NECKS


def stages_for(strides: Sequence[int], family: type[StagedBackbone], old: str) -> Settings:
    """Return ``out_indices`` and ``output_stride`` for ``strides``. The last stage is included."""
    deepest = max(strides)
    stage_strides = [min(stride, deepest) for stride in STRIDES]
    stages: list[int] = []
    for stride in reversed(strides):
        unused = [i for i in range(len(STRIDES)) if stage_strides[i] == stride and i not in stages]
        if unused:
            stages.append(unused[-1])
    if len(stages) < len(strides) or list(strides) != sorted(strides) or deepest not in STRIDES[1:]:
        raise ConfigError(
            f"{old} returns feature maps at strides {list(strides)}, and its heads need those. "
            f"Our strides are {list(STRIDES)}, or stop at 8 or 16 with dilation."
        )
    if deepest not in family.output_strides:
        raise ConfigError(
            f"{old} stops at stride {deepest}, and {family.family} cannot be dilated. Choose an "
            "SCFormer with --arch."
        )
    dilated = {"output_stride": deepest} if deepest < STRIDES[-1] else {}
    return {"out_indices": tuple(reversed(stages)), **dilated}


def fit_widths(
    slot: BackboneSlot,
    probe: Probe,
    old_model: Settings,
    old_maps: Sequence[Tensor],
    new: list[int],
) -> list[str]:
    """Fit the input channels of the neck and heads to the ``new`` widths.

    ``slot.model`` must already have the new backbone. Returns the names of the changed parts.
    """
    old = _widths(old_maps)
    model, wrapper = slot.model, slot.wrapper
    necks = as_list(model.get("neck"))
    changed = []
    if wrapper:
        _fit_wrapper(wrapper, old, new)
        changed.append(type_of(wrapper))
        old_maps = probe.run([old_model["backbone"]])
        old = _widths(old_maps)
        new = _widths(probe.run([model["backbone"]]))
    if necks:
        if _fit_in_channels(necks[0], old, new):
            changed.append("neck")
        if type_of(necks[0]) == "SSDNeck":  # It returns its inputs, then extra feature maps.
            old = list(necks[0]["out_channels"])
            new = [*new, *old[len(new) :]]
            necks[0]["out_channels"] = type(necks[0]["in_channels"])(new)
        elif type_of(necks[0]) == "JPU":  # It replaces its last input with a new feature map.
            old = _widths(probe.run(as_list(old_model["neck"]), old_maps))
            new = _widths(probe.run([model["backbone"], *necks]))
        elif type_of(necks[0]) != "GlobalAveragePooling":  # Other necks set their own widths.
            return changed
    for name in model:
        if name.endswith("head"):
            fitted = [_fit_head(head, old, new) for head in as_list(model[name])]
            if any(fitted):
                changed.append(name)
    return changed


def _widths(maps: Sequence[Tensor]) -> list[int]:
    return [x.shape[1] for x in maps]


def _fit_wrapper(wrapper: Settings, old: list[int], new: list[int]) -> None:
    if type_of(wrapper) == "BiSeNetV1":
        wrapper["context_channels"] = tuple(new[1:])
        # Its fusion module needs: spatial path width + stride-8 width == stride-16 width.
        spatial = wrapper.get("spatial_channels", (64, 64, 64, 128))
        wrapper["spatial_channels"] = (*spatial[:-1], new[2] - new[1])
    else:
        wrapper["last_in_channels"] = (new[-1], new[-2])
        wrapper["ffm_cfg"]["in_channels"] += new[-3] - old[-3]


def _fit_head(head: Settings, old: list[int], new: list[int]) -> bool:
    """Fit a head to the new widths, and return whether it changed.

    In a head without ``in_channels``, such as K-Net's or an RoI head, the submodules are fitted.
    """
    if "in_channels" in head:
        return _fit_in_channels(head, old, new)
    is_changed = False
    for path, part in dicts_in(head, ""):
        if path.endswith("roi_extractor") and part.get("out_channels") == old[-1] != new[-1]:
            part["out_channels"] = new[-1]
            is_changed = True
        elif "in_index" in part or path.endswith((".bbox_head", ".mask_head")):
            is_changed |= _fit_in_channels(part, old, new)
    return is_changed


def _fit_in_channels(part: Settings, old: list[int], new: list[int]) -> bool:
    """Replace the old widths in a module's input channels, and return whether it changed."""
    before = dict(part)
    in_channels = part.get("in_channels")
    if isinstance(in_channels, int):
        index = part.get("in_index", -1)
        if in_channels == old[index]:
            part["in_channels"] = new[index]
            if part.get("num_convs") == 0:  # Such an FCNHead classifies its input directly.
                part["channels"] = new[index]
    elif in_channels:
        forward = list(range(len(old)))
        orders = [part["in_index"]] if "in_index" in part else [forward, forward[::-1]]
        for order in orders:  # YOLOv3's neck lists the deepest feature map first.
            if list(in_channels) == [old[i] for i in order]:
                part["in_channels"] = type(in_channels)(new[i] for i in order)
                break
    if part.get("c1_in_channels"):  # DeepLabV3+ also reads the first feature map.
        part["c1_in_channels"] = new[0]
    return part != before
