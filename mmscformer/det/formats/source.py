"""Where a detector's labels are, and how to read them."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...data.holdout import Holdout


@dataclass(frozen=True)
class CocoSource:
    """A COCO file, or another format's export. docs/data.md explains the options."""

    ann_file: str
    images: str | None
    classes: Sequence[str] | None = None
    masks: bool = True
    boxes_from_masks: bool = False
    crowd_as_objects: bool = False
    ignore_exif: bool = False
    skip_other_classes: bool = False
    skip_bad: bool = False
    holdout: Holdout | None = None
    label_format: str = "coco"
    split: str = "train"  # Of an export.
    white: int | None = None

    @property
    def place(self) -> tuple[str, str | None]:
        """What tells its files from any other set's."""
        is_coco = self.label_format == "coco"
        return self.ann_file, self.images if is_coco else f"{self.ann_file}/{self.split}"
