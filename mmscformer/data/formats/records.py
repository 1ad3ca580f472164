"""The COCO records that every format is converted into."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...text import normalize_name
from ..images import read_header
from ..validation import BadSample, IssueLog
from . import coco_issues, export_issues
from .shapes import rotated_bounds

_IGNORED_REGION = "__ignore__"
IGNORED_REGION_ID = -1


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
        self._objects_of_image: set[str] = set()

    def add_image(self, name: str, size: tuple[object, object] = (None, None)) -> None:
        """Add an image by its path from the export's root, and its (width, height) if stated."""
        image_id = len(self.images) + 1
        self._objects_of_image.clear()
        self.images.append(dict(id=image_id, file_name=name, width=size[0], height=size[1]))

    def add_image_file(
        self, root: Path, name: str, ignore_exif: bool, stated: tuple[object, object] = (None, None)
    ) -> tuple[int, int] | None:
        """Add an image, and return its size, or None if it is unreadable. That is logged later."""
        try:
            size = read_header(root / name).size(ignore_exif)
        except BadSample:
            self.add_image(name)
            return None
        self.add_image(name, stated if all(stated) else size)
        return size

    def add_box(
        self, location: str, class_name: str, box: list[float], degrees: float = 0, **fields: Any
    ) -> None:
        """Add [x, y, width, height], or the box around it once it is rotated about its centre."""
        if not (box[2] and box[3]):
            self.issues.add(export_issues.EMPTY_BOX, location)
            return
        if degrees % 180:
            self.issues.add(coco_issues.BOX_ROTATED, location)
            box = rotated_bounds(box, degrees)
        self.add_object(location, class_name, bbox=box, **fields)

    def add_object(self, location: str, class_name: str, **fields: Any) -> None:
        """Add an object to the last image. ``fields`` are COCO's: bbox, segmentation, iscrowd.

        The class ``__ignore__`` marks a region that is neither learnt nor scored.
        """
        class_name = normalize_name(class_name)
        description = repr((class_name, fields))
        if description in self._objects_of_image:
            self.issues.add(export_issues.REPEATED, location)
            return
        self._objects_of_image.add(description)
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
        names = [name for name in names if name != _IGNORED_REGION]
        if not self._seen_classes <= {*names, _IGNORED_REGION}:  # The list is not for these labels.
            names = sorted(self._seen_classes - {_IGNORED_REGION})
        ids = {_IGNORED_REGION: IGNORED_REGION_ID}
        for number, name in enumerate(names):
            ids.setdefault(name, number)
        for annotation in self.annotations:
            annotation["category_id"] = ids[annotation["category_id"]]
        categories = [dict(id=number, name=name) for number, name in enumerate(names)]
        return dict(images=self.images, annotations=self.annotations, categories=categories)
