"""Finds a model's backbone, measures its maps, and chooses the stages that stand in for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from torch import Tensor

from ...backbones.arguments import STRIDES
from ...backbones.base import StagedBackbone
from ...errors import ConfigError
from .source import Settings, as_list, dicts_in, plain, type_of

# Why no other backbone can serve, by the type of the part that is the cause.
_IMPOSSIBLE = {
    "UNet": "is encoder and decoder in one, and its head reads a map of the image's full size",
    "TridentResNet": "runs three dilated branches of its last stage, which the heads expect",
    "RFP": "feeds the pyramid back into the stages of a second ResNet",
    "ICNet": "calls a ResNet's layers one by one, on images of two sizes",
    "ResLayer": "is the ResNet's own last stage, run on each RoI; choose a config with an FPN",
    "Detectron2Wrapper": "is built by detectron2, which cannot see our backbones",
    "VPD": "is a diffusion model that also reads text",
    "MultimodalEncoderDecoder": "needs CLIP's image encoder, to match its text encoder",
    **dict.fromkeys(["DDRNet", "PIDNet"], "has parallel branches, which its head is built for"),
    **dict.fromkeys(
        ["ByteTrack", "DeepSORT", "OCSORT", "StrongSORT"],
        "tracks what a separate detector finds; swap and train that detector's own config",
    ),
}
# They make a pyramid of a plain ViT's equal maps. Ours is one already.
_PYRAMID_MAKERS = ("Feature2Pyramid", "MultiLevelNeck")
# Backbones that hold an ordinary one, as ``backbone_cfg``.
_WRAPPERS = ("BiSeNetV1", "STDCContextPathNet")
_SIDE = 128


@dataclass(frozen=True)
class Maps:
    widths: list[int]
    strides: list[int]


@dataclass(frozen=True)
class BackboneSlot:
    """Where the backbone stands in a config.

    Attributes:
        path: Of ``model``.
        model: The model whose neck and heads read it: the config's own, or one inside that.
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
        (self.wrapper or self.model)["backbone_cfg" if self.wrapper else "backbone"] = backbone


def find_backbone(model: Settings) -> BackboneSlot:
    for path, part in dicts_in(model, "model"):
        if reason := _IMPOSSIBLE.get(type_of(part)):
            raise ConfigError(f"{type_of(part)} ({path}) {reason}.")
    for path, holder in (("model", model), ("model.detector", model.get("detector"))):
        if isinstance(holder, dict) and isinstance(holder.get("backbone"), dict):
            return BackboneSlot(path, holder)
    raise ConfigError(f"its {type_of(model)} has no `backbone` to replace.")


class Probe:
    """Runs the parts of a model, with random weights, on two small images."""

    def __init__(self, trunk: BackboneSlot) -> None:
        self.side = _SIDE
        if type_of(trunk.backbone) in ("BEiT", "MAE"):  # These take one size only.
            self.side = as_list(trunk.backbone.get("img_size", 224))[0]
        self.images = torch.randn(2, trunk.in_channels, self.side, self.side)

    @torch.no_grad()
    def run(self, parts: Sequence[Settings], maps: Sequence[Tensor] | None = None) -> list[Tensor]:
        """The maps after ``parts``, from those before them or else from the images."""
        given: Any = self.images if maps is None else tuple(maps)
        for settings in parts:
            part = revert_sync_batchnorm(MODELS.build(without_weights(settings)))
            part.train()  # Some give their auxiliary maps only then.
            given = part(given)
        return list(given) if isinstance(given, list | tuple) else [given]

    def measure(self, maps: Sequence[Tensor], name: str) -> Maps:
        if not all(isinstance(each, Tensor) and each.ndim == 4 for each in maps):
            raise ConfigError(
                f"{name} gives its head more than feature maps, such as class tokens."
            )
        strides = [2 ** round(math.log2(self.side / each.shape[2])) for each in maps]
        return Maps([each.shape[1] for each in maps], strides)


def without_weights(settings: Settings) -> Settings:
    """A copy that downloads nothing."""
    settings = plain(settings)
    for _, part in dicts_in(settings, ""):
        if any(type_of(each) == "Pretrained" for each in as_list(part.get("init_cfg"))):
            part["init_cfg"] = None
        for key in ("pretrained", "teacher_ckpt"):
            if part.get(key):
                part[key] = False if part[key] is True else None
    return settings


def makes_a_pyramid(neck: object) -> bool:
    return isinstance(neck, dict) and type_of(neck) in _PYRAMID_MAKERS


def stages_for(strides: Sequence[int], family: type[StagedBackbone], old: str) -> Settings:
    """``out_indices`` and ``output_stride`` for these strides. The last stage is always used."""
    deepest = max(strides)
    ours, stages = [min(stride, deepest) for stride in STRIDES], []
    for stride in reversed(strides):
        free = [i for i, each in enumerate(ours) if each == stride and i not in stages]
        stages += free[-1:]
    if len(stages) < len(strides) or list(strides) != sorted(strides) or deepest not in STRIDES[1:]:
        raise ConfigError(
            f"{old} gives maps at strides {list(strides)}, which its heads are built for. Ours are "
            f"at {list(STRIDES)}, or dilated to stop at 8 or 16."
        )
    if deepest not in family.output_strides:
        raise ConfigError(
            f"{old} stops at stride {deepest}, and {family.family} cannot be dilated. Choose an "
            "SCFormer with --arch."
        )
    dilated = {"output_stride": deepest} if deepest < STRIDES[-1] else {}
    return {"out_indices": tuple(reversed(stages)), **dilated}


def fit_widths(
    trunk: BackboneSlot,
    probe: Probe,
    old_model: Settings,
    old_maps: Sequence[Tensor],
    new: list[int],
) -> list[str]:
    """Change ``trunk.model``, which already has the new backbone. Return the parts changed."""
    old, model, changed = [each.shape[1] for each in old_maps], trunk.model, []
    necks = as_list(model.get("neck"))
    if wrapper := trunk.wrapper:
        _fit_wrapper(wrapper, old, new)
        changed.append(type_of(wrapper))
        old_maps = probe.run([old_model["backbone"]])
        old, new = _widths(old_maps), _widths(probe.run([model["backbone"]]))
    if necks:
        if _fit_reader(necks[0], old, new):
            changed.append("neck")
        if type_of(necks[0]) == "SSDNeck":  # It returns its input, and then maps of its own.
            old = list(necks[0]["out_channels"])
            new = [*new, *old[len(new) :]]
            necks[0]["out_channels"] = type(necks[0]["in_channels"])(new)
        elif type_of(necks[0]) == "JPU":  # It returns all but its last input, and one new map.
            old = _widths(probe.run(as_list(old_model["neck"]), old_maps))
            new = _widths(probe.run([model["backbone"], *necks]))
        elif type_of(necks[0]) != "GlobalAveragePooling":  # Other necks have widths of their own.
            return changed
    for name in [name for name in model if name.endswith("head")]:
        changed += {name for head in as_list(model[name]) if _fit_head(head, old, new)}
    return changed


def _widths(maps: Sequence[Tensor]) -> list[int]:
    return [each.shape[1] for each in maps]


def _fit_wrapper(wrapper: Settings, old: list[int], new: list[int]) -> None:
    if type_of(wrapper) == "BiSeNetV1":
        wrapper["context_channels"] = tuple(new[1:])
        # Its fusion takes the spatial path's map and the stride-8 one to be as wide as the next.
        spatial = wrapper.get("spatial_channels", (64, 64, 64, 128))
        wrapper["spatial_channels"] = (*spatial[:-1], new[2] - new[1])
    else:
        wrapper["last_in_channels"] = (new[-1], new[-2])
        wrapper["ffm_cfg"]["in_channels"] += new[-3] - old[-3]


def _fit_head(head: Settings, old: list[int], new: list[int]) -> bool:
    """A head that reads no map itself, such as K-Net's or an RoI head, holds parts that do."""
    if "in_channels" in head:
        return _fit_reader(head, old, new)
    is_changed = False
    for path, part in dicts_in(head, ""):
        if path.endswith("roi_extractor") and part.get("out_channels") == old[-1] != new[-1]:
            part["out_channels"], is_changed = new[-1], True
        elif "in_index" in part or path.endswith((".bbox_head", ".mask_head")):
            is_changed |= _fit_reader(part, old, new)
    return is_changed


def _fit_reader(part: Settings, old: list[int], new: list[int]) -> bool:
    before, given = dict(part), part.get("in_channels")
    if isinstance(given, int):
        index = part.get("in_index", -1)
        if given == old[index]:
            part["in_channels"] = new[index]
            if part.get("num_convs") == 0:  # Such an FCNHead classifies its input as it is.
                part["channels"] = new[index]
    elif given:
        forward = list(range(len(old)))
        orders = [part["in_index"]] if "in_index" in part else [forward, forward[::-1]]
        for order in orders:  # YOLOv3's neck lists the deepest map first.
            if list(given) == [old[i] for i in order]:
                part["in_channels"] = type(given)(new[i] for i in order)
                break
    if part.get("c1_in_channels"):  # DeepLabV3+ also reads the first map.
        part["c1_in_channels"] = new[0]
    return part != before
