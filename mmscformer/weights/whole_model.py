"""Puts a checkpoint's weights into a whole model, or says why they do not belong there."""

import logging

from mmengine.logging import print_log
from torch import nn

from ..class_names import normal_name
from ..errors import CheckpointError, some_of
from .backbone import check_same_function
from .checkpoint import Checkpoint
from .records import ArchRecord
from .state import State, check_fit, misfits, under, what_fits

BACKBONE = "backbone."


def arch_of(model: nn.Module) -> ArchRecord | None:
    """The ``arch_record`` of the model's backbone, or None if that is not one of ours."""
    records = (getattr(module, "arch_record", None) for module in model.modules())
    return next(filter(None, records), None)


def _misfit_heading(model: nn.Module, state: State, name: str) -> str:
    heading = f"{name} does not fit the config's model"
    name_variant = getattr(getattr(model, "backbone", None), "name_variant", None)
    if name_variant is None:
        return f"{heading}:"
    if not under(state, BACKBONE):
        return f"{heading}. It holds no whole model; a backbone alone goes to --pretrained:"
    held, wanted = (name_variant(under(each, BACKBONE)) for each in (state, model.state_dict()))
    return f"{heading}:" if held == wanted else f"{heading}. It holds {held}, not {wanted}:"


def state_for(model: nn.Module, checkpoint: Checkpoint, allow_new_heads: bool = False) -> State:
    """Return the checkpoint's tensors for ``model``, after checking that they fit it.

    With ``allow_new_heads``, for fine-tuning, only the backbone's trunk has to fit; whatever else
    does not is left out, and listed in the log.
    """
    state, name, wanted = checkpoint.state, checkpoint.name, model.state_dict()

    def must_fit(key: str) -> bool:
        if not allow_new_heads or not hasattr(model, "backbone"):
            return True
        return key.startswith(BACKBONE) and not key.startswith(f"{BACKBONE}out_norms.")

    check_fit(
        {key: tensor for key, tensor in state.items() if must_fit(key)},
        {key: tensor for key, tensor in wanted.items() if must_fit(key)},
        _misfit_heading(model, state, name),
        "Use the config that it was trained with: training leaves a copy in its work directory.",
    )
    check_same_function(checkpoint, arch_of(model) or {})
    if lines := misfits(state, wanted):
        message = "\n  ".join(
            [f"These parts of {name} and the model differ, and start new:", *lines]
        )
        print_log(message, "current", logging.WARNING)
    return what_fits(state, model, name)


def check_same_classes(checkpoint: Checkpoint, classes: list[str] | None) -> None:
    """Refuse a checkpoint whose outputs stand for other classes than the data's labels."""
    trained, name = checkpoint.classes, checkpoint.name
    if trained is None or classes is None:
        return
    trained, classes = (list(map(normal_name, names)) for names in (trained, classes))
    if trained == classes:
        return
    differences = [
        f"label {label} is {old!r} there and {new!r} here"
        for label, (old, new) in enumerate(zip(trained, classes, strict=False))
        if old != new
    ]
    raise CheckpointError(
        f"{name} was trained on other classes than the config's ({len(trained)} against "
        f"{len(classes)}{'; ' + some_of(differences) if differences else ''}). Give the data "
        "set's metainfo the checkpoint's classes, in the same order."
    )
