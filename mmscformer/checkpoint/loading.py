"""Loads a checkpoint into a backbone or a whole model, or says why it does not fit."""

import logging
from collections.abc import Mapping
from typing import ClassVar, Protocol

import torch
from mmengine.logging import print_log
from torch import Tensor, nn

from ..errors import CheckpointError
from ..text import format_list, normalize_name
from .initial_weights import InitialWeights
from .reading import Checkpoint, CheckpointSource
from .records import ArchRecord
from .state import (
    State,
    check_finite,
    check_fit,
    describe_mismatches,
    matching_tensors,
    strip_prefix,
)

_OUTPUT_NORMS = "out_norms."
BACKBONE = "backbone."


class Loadable(Protocol):
    """The interface that the loader needs from a backbone."""

    first_conv_key: ClassVar[str]

    @property
    def arch_record(self) -> ArchRecord: ...

    def state_dict(self) -> State: ...

    def load_state_dict(self, state_dict: State) -> object: ...

    def builds(self, key: str) -> bool: ...

    def describe_variant(self, state: Mapping[str, Tensor]) -> str: ...


def load_backbone(backbone: Loadable, source: CheckpointSource, prefix: str | None = None) -> int:
    """Load all of the backbone's weights or none, and return the number of tensors loaded.

    Output norms that the file lacks keep their values. An RGB first conv is adapted to the
    backbone's ``in_channels``.

    Args:
        backbone: The backbone to load into.
        source: 'starter', or the path, URL or hub name of a model of any task.
        prefix: Where the backbone's keys start. Needed only if the file holds several.

    Raises:
        CheckpointError: The file is unreadable, or holds a different backbone.
    """
    if isinstance(source, Checkpoint):
        checkpoint = source
    else:
        checkpoint = InitialWeights.parse(source).read(backbone.arch_record)
    name = checkpoint.name
    found = _find_backbone(checkpoint.state, backbone, prefix, name)
    wanted = backbone.state_dict()
    given = {key: tensor for key, tensor in found.items() if backbone.builds(key)}
    notes = []

    first_conv = backbone.first_conv_key
    in_channels = wanted[first_conv].shape[1]
    if given[first_conv].shape[1:2] == (3,) and in_channels != 3:
        given[first_conv] = adapt_rgb_conv(given[first_conv], in_channels)
        notes.append(f"The first conv was adapted from 3 to {in_channels} channels.")

    norms_given = {_module_name(key) for key in given if key.startswith(_OUTPUT_NORMS)}
    new = {k for k in wanted if k.startswith(_OUTPUT_NORMS) and _module_name(k) not in norms_given}
    if new:
        notes.append(
            f"Output norms start new: {', '.join(sorted({_module_name(key) for key in new}))}."
        )

    check_fit(
        given,
        {key: tensor for key, tensor in wanted.items() if key not in new},
        f"{name} holds {backbone.describe_variant(found)}, which does not fit this "
        f"{backbone.describe_variant(wanted)}:",
        "Use the arch, norm_cfg and in_channels that the file was trained with, or another file.",
    )
    check_same_pooling(checkpoint, backbone.arch_record)
    check_finite(given, name)
    given = {key: given[key] for key in given if key in wanted}  # A frozen norm counts no batches.
    backbone.load_state_dict({**wanted, **given})
    summary = f"Loaded {len(given)} of the backbone's {len(wanted)} tensors from {name}."
    print_log(" ".join([summary, *notes]), "current")
    return len(given)


def check_same_pooling(checkpoint: Checkpoint, arch: ArchRecord) -> None:
    """Refuse recorded pooling settings that differ, which no tensor's shape would reveal."""
    recorded = checkpoint.meta.get("arch")
    for key in ("pool_sizes", "attention_strides"):
        stored = recorded.get(key) if isinstance(recorded, dict) else None
        if stored is not None and key in arch and stored != arch[key]:
            raise CheckpointError(
                f"{checkpoint.name} was trained with {key}={stored}, and this backbone has "
                f"{arch[key]}. Give arch the file's {key}."
            )


def _module_name(key: str) -> str:
    return key.rpartition(".")[0]


def _find_backbone(state: State, backbone: Loadable, prefix: str | None, name: str) -> State:
    anchor = backbone.first_conv_key
    prefixes = [key.removesuffix(anchor) for key in state if f".{key}".endswith(f".{anchor}")]
    if not prefixes:
        raise CheckpointError(
            f"{name} holds no {type(backbone).__name__}: none of its keys ends in {anchor!r}. "
            f"They are {format_list(state)}. Give weights of this backbone."
        )
    chosen = prefixes
    if prefix is not None:
        chosen = [
            p for p in prefixes if p.rstrip(".") == prefix.removeprefix("module.").rstrip(".")
        ]
    if len(chosen) != 1:
        given = "" if prefix is None else f", not {prefix!r}"
        raise CheckpointError(
            f"{name} holds a backbone under {' and '.join(map(repr, prefixes))}. Set init_cfg's "
            f"prefix to the one to load{given}."
        )
    return strip_prefix(state, chosen[0])


def adapt_rgb_conv(weight: Tensor, in_channels: int) -> Tensor:
    """Adapt (out, 3, h, w) filters to ``in_channels``, keeping their response to grey input."""
    weight = weight.float()
    if in_channels < 3:
        return weight.sum(dim=1, keepdim=True).repeat(1, in_channels, 1, 1) / in_channels
    colours = torch.arange(in_channels) % 3
    return weight[:, colours] / colours.bincount()[colours, None, None]


def arch_of(model: nn.Module) -> ArchRecord | None:
    """Return the ``arch_record`` of the model's backbone, or None if that is not one of ours."""
    records = (getattr(module, "arch_record", None) for module in model.modules())
    return next(filter(None, records), None)


def _mismatch_heading(model: nn.Module, state: State, name: str) -> str:
    heading = f"{name} does not fit the config's model"
    describe_variant = getattr(getattr(model, "backbone", None), "describe_variant", None)
    if describe_variant is None:
        return f"{heading}:"
    if not strip_prefix(state, BACKBONE):
        return f"{heading}. It holds no whole model; a backbone alone goes to --pretrained:"
    held = describe_variant(strip_prefix(state, BACKBONE))
    wanted = describe_variant(strip_prefix(model.state_dict(), BACKBONE))
    return f"{heading}:" if held == wanted else f"{heading}. It holds {held}, not {wanted}:"


def state_for_model(
    model: nn.Module, checkpoint: Checkpoint, allow_new_heads: bool = False
) -> State:
    """Return the checkpoint's tensors for ``model``, after checking that they fit it.

    With ``allow_new_heads``, for fine-tuning, only the backbone's stem and stages have to fit.
    Other tensors that do not fit are skipped and listed in the log.
    """
    state, name, wanted = checkpoint.state, checkpoint.name, model.state_dict()

    def must_fit(key: str) -> bool:
        if not allow_new_heads or not hasattr(model, "backbone"):
            return True
        return key.startswith(BACKBONE) and not key.startswith(f"{BACKBONE}out_norms.")

    check_fit(
        {key: tensor for key, tensor in state.items() if must_fit(key)},
        {key: tensor for key, tensor in wanted.items() if must_fit(key)},
        _mismatch_heading(model, state, name),
        "Use the config that it was trained with: training leaves a copy in its work directory.",
    )
    check_same_pooling(checkpoint, arch_of(model) or {})
    lines = describe_mismatches(state, wanted)
    if lines:
        message = "\n  ".join(
            [f"These parts of {name} and the model differ, and start new:", *lines]
        )
        print_log(message, "current", logging.WARNING)
    return matching_tensors(state, model, name)


def check_same_classes(checkpoint: Checkpoint, classes: list[str] | None) -> None:
    """Refuse a checkpoint that was trained on classes other than the dataset's."""
    trained, name = checkpoint.classes, checkpoint.name
    if trained is None or classes is None:
        return
    trained, classes = (list(map(normalize_name, names)) for names in (trained, classes))
    if trained == classes:
        return
    differences = [
        f"label {label} is {old!r} there and {new!r} here"
        for label, (old, new) in enumerate(zip(trained, classes, strict=False))
        if old != new
    ]
    details = f"; {format_list(differences)}" if differences else ""
    raise CheckpointError(
        f"{name} was trained on other classes than the config's ({len(trained)} against "
        f"{len(classes)}{details}). Give the dataset's metainfo the checkpoint's classes, in the "
        "same order."
    )
