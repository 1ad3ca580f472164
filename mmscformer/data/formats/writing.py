"""The base class of the writers, which save predictions as a dataset to correct and train on."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from ..polygons import Ring, rings_of
from ..predictions import Prediction


class Shape(NamedTuple):
    label: int
    corners: list[float]  # x1, y1, x2, y2, inside the image.
    rings: list[Ring]  # Empty for a box.


class Writer(ABC):
    """Writes images and their labels below ``root``, one image at a time."""

    image_folder: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]  # All the files and folders that it creates in ``root``.

    def __init__(self, root: Path, classes: Sequence[str]) -> None:
        self.root = root
        self.classes = list(classes)

    def add(self, image: Path, stem: str, prediction: Prediction) -> None:
        """Copy the image, and write its labels."""
        target = self.file(f"{self.image_folder}/{stem}{image.suffix}")
        shutil.copyfile(image, target)  # Through a link, an edit would change the original too.
        self.add_labels(target, prediction)

    def file(self, name: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name: str, text: str) -> None:
        self.file(name).write_bytes(text.encode(errors="surrogateescape"))

    @abstractmethod
    def add_labels(self, image: Path, prediction: Prediction) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Write the files that describe the whole dataset."""


def shapes_of(prediction: Prediction, with_masks: bool = True) -> list[Shape]:
    """Return the objects that have an area. Each part of a segmentor's region is one."""
    shapes = []
    for record, box in zip(prediction.objects, prediction.boxes, strict=True):
        label = record["category_id"]
        if "segmentation" not in record or not with_masks:
            corners = box.clip(0, [prediction.width, prediction.height] * 2).round(2)
            if (corners[2:] > corners[:2]).all():
                shapes.append(Shape(label, corners.tolist(), []))
            continue
        rings = rings_of(record["segmentation"])
        objects = [rings]
        if prediction.task == "segmentor":
            is_background = record["category_name"].strip("_").lower() == "background"
            objects = [] if is_background else [[ring] for ring in rings]
        for parts in filter(None, objects):
            points = np.concatenate(parts)
            shapes.append(Shape(label, [*points.min(0).tolist(), *points.max(0).tolist()], parts))
    return shapes
