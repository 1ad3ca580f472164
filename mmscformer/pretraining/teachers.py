"""Chooses the teacher from which ``warm-start`` distils a student."""

from typing import Any

import torch

from ..checkpoint.load_timm import load_timm_model
from ..checkpoint.reading import Checkpoint
from ..checkpoint.records import value_at
from ..extras import require
from ..fileio import PathLike
from .convnext import is_convnext_classifier
from .inheriting import can_inherit

# From the strongest and widest to the weakest and narrowest.
CONVNEXT_TEACHERS = (
    "convnext_tiny.in12k_ft_in1k",
    "convnext_pico.d1_in1k",
    "convnext_atto.d2_in1k",
)
# A student with random weights learns more in a short run from this one, which is cheap.
RESNET_TEACHER = "resnet18.a1_in1k"
# A narrower student keeps less of a strong teacher than of the next weaker one.
_GOOD_WIDTH_RATIO = 2 / 3
_CLASSIFIER_KEY = "head.fc.weight"


def choose_teacher(
    given: PathLike | None, arch: object, source: Checkpoint | None, resumed: Checkpoint | None
) -> tuple[str, bool]:
    """Return the teacher's name, and whether the student is to learn its classifier too.

    It is if the teacher is a ConvNeXt, and the student can inherit its weights or has a ``source``
    that learned a classifier in this way. A resumed run keeps what it began with.
    """
    if resumed is not None:
        recorded = value_at(resumed.meta, "warm_start.teacher")
        return str(given or recorded or RESNET_TEACHER), _CLASSIFIER_KEY in resumed.state

    if given is not None:
        name, model = str(given), load_timm_model(given)
    else:
        name = _teacher_to_inherit(arch) if source is None else _teacher_of(source)
        model = _without_weights(name)

    if not is_convnext_classifier(model):
        learns_classes = False
    elif source is None:
        learns_classes = can_inherit(arch, model)
    else:
        learns_classes = source.is_warm_start and _CLASSIFIER_KEY in source.state
    if given is None and not learns_classes:
        return RESNET_TEACHER, False
    return name, learns_classes


def _teacher_to_inherit(arch: object) -> str:
    """Return the strongest ConvNeXt that the student is wide enough for, or else the narrowest."""
    for name in CONVNEXT_TEACHERS:
        if can_inherit(arch, _without_weights(name), _GOOD_WIDTH_RATIO):
            return name
    return CONVNEXT_TEACHERS[-1]


def _teacher_of(source: Checkpoint) -> str:
    """Return the ConvNeXt that taught ``source`` if it is a default one, or else the strongest.

    A file from elsewhere must not decide what is downloaded.
    """
    recorded = value_at(source.meta, "warm_start.teacher")
    return str(recorded) if recorded in CONVNEXT_TEACHERS else CONVNEXT_TEACHERS[0]


def _without_weights(name: str) -> Any:
    with torch.device("meta"):
        return require("timm").create_model(name)
