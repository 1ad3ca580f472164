"""The interface of a label format: where its labels are, and the COCO records that it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ...data.layout import Tree
from ...data.splits import Holdout
from ...data.validation import BadSample, IssueLog
from ...text import normalize_name

_IGNORED_REGION = "__ignore__"
IGNORED_REGION_ID = -1


@dataclass(frozen=True)
class CocoSource:
    """A COCO file or another format's export, and how to read it. See docs/data.md."""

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
    split: str = "train"  # Unused for COCO, which has one file per split.
    white: int | None = None

    @property
    def cache_key(self) -> tuple[str, str | None]:
        """The paths that identify this dataset in the validation cache."""
        is_coco = self.label_format == "coco"
        return self.ann_file, self.images if is_coco else f"{self.ann_file}/{self.split}"


class Records:
    """Collects one split's images and objects as COCO records.

    An annotation's id is its location, such as "a.txt line 3", so that messages can point to it.
    """

    def __init__(self, issues: IssueLog, classes: Sequence[str] = ()) -> None:
        self.issues = issues
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self.faulty_ids: set[int] = set()
        self._declared_classes = list(classes)
        self._seen_classes: set[str] = set()

    def add_image(self, name: str, size: tuple[object, object] = (None, None)) -> None:
        """Add an image by its path from the export's root, and its (width, height) if stated."""
        image_id = len(self.images) + 1
        self.images.append(dict(id=image_id, file_name=name, width=size[0], height=size[1]))

    def add_object(self, location: str, class_name: str, **fields: Any) -> None:
        """Add an object to the last image. ``fields`` are COCO's: bbox, segmentation, iscrowd."""
        class_name = normalize_name(class_name)
        self._seen_classes.add(class_name)
        self.annotations.append(
            dict(id=location, image_id=len(self.images), category_id=class_name, **fields)
        )

    def reject_image(self, error: BadSample, location: str) -> None:
        """Log an error in the last image's labels, and mark that image as faulty."""
        self.issues.add_error(error, location)
        self.faulty_ids.add(len(self.images))

    def to_coco(self) -> dict[str, list[Any]]:
        """Return the contents of a COCO file. Call this once: it numbers the classes in place."""
        names = [normalize_name(name) for name in self._declared_classes]
        names = names or sorted(self._seen_classes - {_IGNORED_REGION})
        ids = {_IGNORED_REGION: IGNORED_REGION_ID}
        for number, name in enumerate(names):
            ids.setdefault(name, number)
        for annotation in self.annotations:
            annotation["category_id"] = ids[annotation["category_id"]]
        categories = [dict(id=number, name=name) for number, name in enumerate(names)]
        return dict(images=self.images, annotations=self.annotations, categories=categories)


class Format(Protocol):
    """Reads an export in place. ``export`` is the user's path, and ``tree`` lists its files."""

    def __init__(self, tree: Tree, export: Path, issues: IssueLog) -> None: ...

    @property
    def splits(self) -> dict[str, list[str]]:
        """The files of each split that the export has: 'train', 'val' or 'test'."""

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        """Return a split's labels in pixels. Use ``classes`` only if the export names none."""
