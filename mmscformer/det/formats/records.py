"""What each format's reader gives to the checks: COCO's records."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from ...class_names import normal_name
from ...data.findings import Faulty, Findings
from ...data.layout import Tree

_IGNORED_REGION, IGNORED_REGION_ID = "__ignore__", -1


class Records:
    """One split's pictures and objects. Ids are names and places, as messages should give them."""

    def __init__(self, findings: Findings, classes: Sequence[str] = ()) -> None:
        self.findings = findings
        self.images: list[dict[str, Any]] = []
        self.annotations: list[dict[str, Any]] = []
        self.faulty: set[int] = set()
        self._declared, self._seen = list(classes), set[str]()

    def add_picture(self, name: str, size: tuple[object, object] = (None, None)) -> None:
        number = len(self.images) + 1
        self.images.append(dict(id=number, file_name=name, width=size[0], height=size[1]))

    def add_object(self, where: str, name: str, **shape: Any) -> None:
        """To the last picture."""
        name = normal_name(name)
        self._seen.add(name)
        self.annotations.append(
            dict(id=where, image_id=len(self.images), category_id=name, **shape)
        )

    def spoil_picture(self, error: Faulty, where: str) -> None:
        self.findings.file(error, where)
        self.faulty.add(len(self.images))

    def contents(self) -> dict[str, list[Any]]:
        names = list(map(normal_name, self._declared)) or sorted(self._seen - {_IGNORED_REGION})
        ids: dict[str, int] = {_IGNORED_REGION: IGNORED_REGION_ID}
        for number, name in enumerate(names):
            ids.setdefault(name, number)
        for each in self.annotations:
            each["category_id"] = ids[each["category_id"]]
        categories = [dict(id=number, name=name) for number, name in enumerate(names)]
        return dict(images=self.images, annotations=self.annotations, categories=categories)


class Format(Protocol):
    """An export whose labels are read in place."""

    def __init__(self, tree: Tree, given: Path, findings: Findings) -> None: ...

    @property
    def splits(self) -> dict[str, list[str]]:
        """Each split's files, by 'train', 'val' and 'test'."""

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records: ...
