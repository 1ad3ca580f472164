"""Puts a checkpoint's weights into a whole model, or says why they do not belong there."""

import logging
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmengine.logging import print_log
from mmengine.model import PretrainedInit
from mmengine.registry import WEIGHT_INITIALIZERS
from mmengine.runner.checkpoint import CheckpointLoader
from torch import nn

from ..errors import CheckpointError
from ..weights import check_fit, model_state, read_checkpoint
from ..weights.backbone import check_recorded_arch
from ..weights.reading import meta_of
from ..weights.state import State, check_finite, misfits, some_of
from .checkpoint_format import arch_of

_BACKBONE = "backbone."


def _under(state: State, prefix: str) -> State:
    return {
        key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)
    }


def _misfit_heading(model: nn.Module, state: State, name: str) -> str:
    heading = f"{name} does not fit the config's model"
    name_variant = getattr(getattr(model, "backbone", None), "name_variant", None)
    if name_variant is None:
        return f"{heading}:"
    if not _under(state, _BACKBONE):
        return f"{heading}. It holds no whole model; a backbone alone goes to --pretrained:"
    held, wanted = (name_variant(_under(each, _BACKBONE)) for each in (state, model.state_dict()))
    return f"{heading}:" if held == wanted else f"{heading}. It holds {held}, not {wanted}:"


def fitting_state(
    model: nn.Module, checkpoint: dict[str, Any], name: str, allow_new_heads: bool = False
) -> State:
    """Return the checkpoint's tensors for ``model``, after checking that they fit it.

    With ``allow_new_heads``, for fine-tuning, only the backbone's trunk has to fit; whatever else
    does not is left out, and listed in the log.
    """
    state, wanted = model_state(checkpoint, name), model.state_dict()

    def must_fit(key: str) -> bool:
        if not allow_new_heads or not hasattr(model, "backbone"):
            return True
        return key.startswith(_BACKBONE) and not key.startswith(f"{_BACKBONE}out_norms.")

    check_fit(
        {key: tensor for key, tensor in state.items() if must_fit(key)},
        {key: tensor for key, tensor in wanted.items() if must_fit(key)},
        _misfit_heading(model, state, name),
        "Use the config that it was trained with: training leaves a copy in its work directory.",
    )
    check_recorded_arch(checkpoint, arch_of(model) or {}, name)
    if lines := misfits(state, wanted):
        message = "\n  ".join(
            [f"These parts of {name} and the model differ, and start new:", *lines]
        )
        print_log(message, "current", logging.WARNING)
    fitting = OrderedDict(
        (key, tensor)
        for key, tensor in state.items()
        if key in wanted and tensor.shape == wanted[key].shape
    )
    check_finite(fitting, name)
    # The keys are today's, so no module may rename them as it would an old version's.
    fitting._metadata = getattr(wanted, "_metadata", None)  # type: ignore[attr-defined]
    return fitting


def recorded_classes(checkpoint: dict[str, Any]) -> list[str] | None:
    meta = meta_of(checkpoint)
    dataset_meta = meta.get("dataset_meta") or {}
    names = meta.get("classes") or dataset_meta.get("classes") or meta.get("CLASSES")
    if isinstance(names, str):
        return [names]
    return [str(name) for name in names] if names else None


def check_classes(checkpoint: dict[str, Any], classes: list[str] | None, name: str) -> None:
    """Refuse a checkpoint whose outputs stand for other classes than the data's labels."""
    trained = recorded_classes(checkpoint)
    if trained is None or classes is None or trained == classes:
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


class _CheckedPretrainedInit(PretrainedInit):
    """``Pretrained`` for modules that are not ours: read as data, and it must load something."""

    def __call__(self, module: nn.Module) -> None:
        name = str(self.checkpoint)
        if "://" in name and not name.startswith(("http://", "https://", "hf://")):
            checkpoint = CheckpointLoader.load_checkpoint(name, "cpu")  # A model zoo's own name.
        else:
            checkpoint = read_checkpoint(name)
        state = model_state(checkpoint, name)
        if self.prefix:
            state = _under(state, self.prefix.rstrip(".") + ".")
        wanted = module.state_dict()
        if arch_of(module) is not None:
            state = fitting_state(module, {**checkpoint, "state_dict": state}, name, True)
        loaded = {k: v for k, v in state.items() if k in wanted and v.shape == wanted[k].shape}
        owner = type(module).__name__
        if not loaded:
            raise CheckpointError(
                f"Nothing in {name} fits {owner}, whose keys are {some_of(wanted)}. If the file "
                "holds a whole model, give init_cfg a prefix such as 'backbone.'."
            )
        check_finite(loaded, name)
        module.load_state_dict(loaded, strict=False)
        summary = f"Loaded {len(loaded)} of {owner}'s {len(wanted)} tensors from {name}."
        print_log("\n  ".join([summary, *misfits(state, wanted)]), "current")


@contextmanager
def checked_pretrained_init() -> Iterator[None]:
    """Let ``init_cfg``s use our reader for a while, leaving the rest of the process as it was."""
    stock = WEIGHT_INITIALIZERS.get("Pretrained")
    WEIGHT_INITIALIZERS.register_module("Pretrained", force=True, module=_CheckedPretrainedInit)
    try:
        yield
    finally:
        WEIGHT_INITIALIZERS.register_module("Pretrained", force=True, module=stock)
