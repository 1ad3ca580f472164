"""What the skeleton of ``init`` and one kind of data tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from ..weights import Checkpoint
from .planning import USUAL_TUNING, Budget, Tuning


@dataclass(frozen=True)
class Request:
    """What the user has asked for.

    Attributes:
        budget: Of the device.
        arch: The backbone's, as the config will have it.
        widths: Of the backbone's maps.
        seed: For a held-out share.
        size: The long side of the pictures that the model sees, if the user chose it.
        is_fine_tuning: Whether the backbone starts from weights.
        earlier: A model whose neck and heads will be loaded, and so decide their widths.
        flip: Whether to mirror pictures in training, if the user chose.
    """

    budget: Budget
    arch: str | Mapping[str, object]
    widths: list[int]
    seed: int
    size: int | None
    is_fine_tuning: bool
    earlier: Checkpoint | None
    flip: bool | None = None


@dataclass(frozen=True)
class Draft:
    """A config's parts that depend on the kind of data.

    Attributes:
        title: The model's name.
        base: The toolbox, its model config, and our package for it.
        data_root: The folder that the data sets' paths start from.
        classes: In label order.
        sizes: ``scale`` and ``crop``, which the pipelines name.
        model: The changes to the toolbox's model.
        class_layers: Each output layer's rows for one class.
        datasets: For training and for validation.
        pictures: In each of those.
        trained_pictures: Those of the first that training does not leave out.
        is_held_out: Whether the second was split from the first.
        data_comment: Stands above the loaders.
        evaluator: The metric's config.
        metric: The score that picks the best checkpoint.
        batch: Pictures in a step.
        lr: The learning rate.
        choices: What was chosen, in words.
        notes: What was noticed in the data.
        size_comment: Stands above ``sizes``.
        tuning: Counts if the backbone starts from weights.
    """

    title: str
    base: tuple[str, str, str]
    data_root: str
    classes: list[str]
    sizes: dict[str, tuple[int, int]]
    model: dict[str, Any]
    class_layers: dict[str, int]
    datasets: tuple[dict[str, Any], dict[str, Any]]
    pictures: tuple[int, int]
    trained_pictures: int
    is_held_out: bool
    data_comment: str
    evaluator: dict[str, object]
    metric: str
    batch: int
    lr: float
    choices: list[str]
    notes: list[str]
    size_comment: str = "Pictures are fitted into `scale`: (long side, short side)."
    tuning: Tuning = USUAL_TUNING


class LabelledData(Protocol):
    def draft(self, request: Request) -> Draft:
        """Read the files, and raise DataError with every problem in them."""
