"""Fits the starter heads, a Mask R-CNN's neck and heads, to an R-CNN of any width and classes.

All variants share them, except for the FPN's lateral convs, which read the backbone. The file
holds each variant's own under its name, as in ``xs.neck.lateral_convs.0.conv.weight``.
"""

import re

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from .reading import Checkpoint
from .records import value_at
from .starter import HEADS_FILE, STARTER
from .state import State
from .widening import widen

_NUM_LEVELS, _ROI_CELLS = 4, 7 * 7
_FIRST_FC = "roi_head.bbox_head.shared_fcs.0.weight"


def has_their_backbone(model: nn.Module) -> bool:
    """Return whether the backbone has loaded its starter weights, which the starter heads read."""
    backbone = getattr(model, "backbone", None)
    return bool(value_at(getattr(backbone, "initial_weights", None), "source") == STARTER)


def starter_heads(model: nn.Module) -> Checkpoint:
    """Return the starter heads, in the shapes of the model's layers.

    The outputs that depend on the anchors or the classes are left to start at random, except for
    the masks: every class starts with the same.
    """
    checkpoint = Checkpoint("the starter heads", Checkpoint.read(HEADS_FILE).contents)
    variant = value_at(model.get_submodule("backbone").arch_record, "name")
    stored = {key.removeprefix(f"{variant}."): value for key, value in checkpoint.state.items()}
    wanted = model.state_dict()
    _check_fits(wanted)
    first_level = sum(f"neck.fpn_convs.{i}.gn.weight" not in wanted for i in range(_NUM_LEVELS))
    state: State = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # Every process has to add the same noise.
        for key, tensor in wanted.items():
            source_key = re.sub(
                r"^(neck\.\w+)\.(\d)",
                lambda found: f"{found[1]}.{int(found[2]) + first_level}",
                key,
            )
            if source_key in stored:
                state[key] = _fitted(key, stored[source_key].float(), tensor)
            elif re.fullmatch(r"roi_head\.mask_head\.convs\.\d+\.conv\.weight", key):
                state[key] = nn.init.dirac_(tensor.clone())  # An extra conv passes its input on.
    return checkpoint.with_state(state)


def _check_fits(wanted: State) -> None:
    norm, first_fc = wanted.get("neck.fpn_convs.0.gn.weight"), wanted.get(_FIRST_FC)
    if norm is None or first_fc is None or first_fc.shape[1] != len(norm) * _ROI_CELLS:
        raise CheckpointError(
            "The starter heads fit Mask R-CNN and Faster R-CNN, with GroupNorm in the FPN and RoIs "
            "of 7x7. For this model, remove heads_from='starter' from the config."
        )


def _fitted(key: str, weight: Tensor, wanted: Tensor) -> Tensor:
    if key == _FIRST_FC:  # Its inputs are an RoI's channels, flattened.
        by_channel = weight.unflatten(1, (-1, _ROI_CELLS))
        return widen(by_channel, wanted.unflatten(1, (-1, _ROI_CELLS)).shape).flatten(1)
    if key.endswith("upsample.weight"):  # A transposed conv has its inputs first.
        return widen(weight.transpose(0, 1), wanted.transpose(0, 1).shape).transpose(0, 1)
    if ".fc_reg." in key:  # Each class may have four outputs of its own.
        weight = torch.cat([weight] * (len(wanted) // len(weight)))
    return widen(weight, wanted.shape)
