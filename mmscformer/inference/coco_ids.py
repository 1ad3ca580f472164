"""An annotation file's own ids, for results that pycocotools accepts against it."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..class_names import normal_name
from ..data.layout import folded
from ..errors import DataError, some_of


class CocoIds(NamedTuple):
    images: dict[Path, Any]
    categories: list[Any]  # By label.


def _parts(name: str) -> list[str]:
    """From the file's own name upwards."""
    return folded(name).replace("\\", "/").split("/")[::-1]


def read_ids(file: Path, pictures: Iterable[Path], classes: Sequence[str]) -> CocoIds:
    """Classes go by name, and pictures by the longest ending of their path that fits."""
    by_name, categories = defaultdict(list), defaultdict(list)
    try:
        coco = json.loads(file.read_bytes())
        for image in coco["images"]:
            parts = _parts(image["file_name"])
            by_name[parts[0]].append((parts, image["id"]))
        used = {each["category_id"] for each in coco.get("annotations", ())}
        for each in coco["categories"]:
            categories[normal_name(each["name"])].append(each["id"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(
            f"--ids-from needs a COCO file with images and categories, and {file} is none "
            f"({type(error).__name__}: {error})."
        ) from error
    names = list(map(normal_name, classes))
    # Roboflow names an unused super-category as it does the one class.
    ids = [set(categories[name]) & used or set(categories[name]) for name in names]
    if unclear := [name for name, found in zip(names, ids, strict=True) if len(found) != 1]:
        raise DataError(
            f"{file} does not have exactly one category for {some_of(map(repr, unclear))}. Add "
            "or rename them there."
        )
    images: dict[Path, Any] = {}
    taken: dict[Any, Path] = {}
    for picture in pictures:
        own, fits = _parts(picture.as_posix()), defaultdict(list)
        for parts, number in by_name[own[0]]:
            same = [a == b for a, b in zip(own, parts, strict=False)]
            fits[[*same, False].index(False)].append(number)
        if not fits or len(best := fits[max(fits)]) > 1:
            raise DataError(
                f"{file} has {'several entries' if fits else 'no entry'} for {picture}. Give only "
                "the pictures that it lists."
            )
        images[picture] = best[0]
        if (other := taken.setdefault(best[0], picture)) != picture:
            raise DataError(f"{other} and {picture} fit one entry of {file}. Give only its own.")
    return CocoIds(images, [each.pop() for each in ids])
