"""What each format's reader gives to the checks: COCO's records."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ...data.layout import Tree
from ...data.splits import Holdout
from ...data.validation import BadSample, IssueLog
from ...text import normalize_name

_IGNORED_REGION, IGNORED_REGION_ID = "__ignore__", -1


class Records:
    """One split's images and objects. Ids are names and places, as messages should give them."""

    def __init__(self, issues: IssueLog, classes: Sequence[str] = ()) -> None:
        self.issues = issues
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self.faulty: set[int] = set()
        self._declared, self._seen = list(classes), set[str]()

    def add_image(self, name: str, size: tuple[object, object] = (None, None)) -> None:
        number = len(self.images) + 1
        self.images.append(dict(id=number, file_name=name, width=size[0], height=size[1]))

    def add_object(self, where: str, name: str, **shape: Any) -> None:
        """To the last image."""
        name = normalize_name(name)
        self._seen.add(name)
        self.annotations.append(
            dict(id=where, image_id=len(self.images), category_id=name, **shape)
        )

    def spoil_image(self, error: BadSample, where: str) -> None:
        self.issues.file(error, where)
        self.faulty.add(len(self.images))

    def contents(self) -> dict[str, list[Any]]:
        names = list(map(normalize_name, self._declared)) or sorted(self._seen - {_IGNORED_REGION})
        ids: dict[str, int] = {_IGNORED_REGION: IGNORED_REGION_ID}
        for number, name in enumerate(names):
            ids.setdefault(name, number)
        for each in self.annotations:
            each["category_id"] = ids[each["category_id"]]
        categories = [dict(id=number, name=name) for number, name in enumerate(names)]
        return dict(images=self.images, annotations=self.annotations, categories=categories)


class Format(Protocol):
    """An export whose labels are read in place."""

    def __init__(self, tree: Tree, given: Path, issues: IssueLog) -> None: ...

    @property
    def splits(self) -> dict[str, list[str]]:
        """Each split's files, by 'train', 'val' and 'test'."""

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records: ...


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
