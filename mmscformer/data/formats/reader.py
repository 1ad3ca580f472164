"""Reads a detector's labels in any format, for training, scoring, ``init`` and ``check-data``."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from ...extras import gc_disabled
from ..classes import MAX_CLASSES
from ..layout import folder_of, split_of
from ..pairing import LISTED_BUT_MISSING, ImageFinder, read_list
from ..source import DatasetSource
from ..splits import Holdout, in_split
from ..validation import BadSample, IssueLog, Severity, raising_data_errors
from . import coco_issues
from .annotations import AnnotationReader, check_dataset
from .coco import Id, normalize_id, read_categories
from .images import ImageFolder, LabelledImage, read_images

# These report missing COCO fields, which other formats are not expected to have.
_COCO_ONLY_ISSUES = (
    coco_issues.BOX_FROM_MASK,
    coco_issues.IDS_RENUMBERED,
    coco_issues.NO_AREA,
    coco_issues.NO_CROWD_FLAG,
    coco_issues.NO_SIZE,
)


class LabelSet(NamedTuple):
    """One split's checked labels. Use them only if ``issues`` has no errors."""

    classes: list[str]
    category_ids: list[Id | None]  # Each class's id in the file, or None if it is not there.
    images: list[LabelledImage]
    issues: IssueLog


def read_coco(source: DatasetSource, decode: bool = False) -> LabelSet:
    """Read, repair and check one split's labels. The files are never changed.

    Errors in the labels are collected in the result's ``issues``. With ``decode``, every image is
    decoded in full, rather than checked by its header and ending.
    """
    issues = IssueLog(Path(source.labels), source.skip_bad)
    decode = decode or source.skip_bad  # Only decoding finds the corrupt images to skip.
    is_coco = source.label_format == "coco"
    with gc_disabled():
        try:
            if is_coco:
                contents = _load_coco_file(source)
                faulty_ids: set[int] = set()
                root = source.images
            else:
                contents, faulty_ids, root = _load_export(source, issues)
        except BadSample as error:
            issues.add(replace(error.issue, severity=Severity.FATAL), error.detail)
            return LabelSet(list(source.classes or []), [], [], issues)
        if len(contents["categories"]) > MAX_CLASSES:
            issues.add(coco_issues.TOO_MANY_CLASSES, f"{len(contents['categories']):,}")
            return LabelSet(list(source.classes or []), [], [], issues)
        records = contents["annotations"]
        counts = Counter(
            normalize_id(record.get("category_id")) for record in records if type(record) is dict
        )
        categories = read_categories(
            contents["categories"], counts, source.classes, source.skip_other_classes, issues
        )
        are_upright = partial(_labels_are_upright, contents)
        folder = None if root is None else ImageFolder(root, split_of(Path(source.labels).name))
        by_id = read_images(contents["images"], folder, source, decode, issues, are_upright)
        for image_id in faulty_ids:
            by_id[image_id].is_faulty = True
        AnnotationReader(source, categories, by_id, issues).read_all(records)
    if not is_coco:
        for issue in _COCO_ONLY_ISSUES:
            issues.discard(issue)

    images = [image for image in by_id.values() if not image.is_faulty]
    check_dataset(images, categories.classes, issues)
    if len({type(image.id) for image in images}) > 1:  # Ids must be sortable for scoring.
        for image in images:
            image.id = str(image.id)
    id_by_label = {label: key for key, label in reversed(categories.label_by_id.items())}
    ids = [id_by_label.get(label) for label in range(len(categories.classes))]
    if source.image_list:
        images = _listed(images, Path(source.image_list), issues)
    images = _without_excluded(images, set(source.exclude))
    images = holdout_split(images, source.holdout)
    return LabelSet(categories.classes, ids, images, issues)


def _without_excluded(images: list[LabelledImage], excluded: set[str]) -> list[LabelledImage]:
    """An entry of ``excluded`` names an image, or its folder with a final slash."""
    kept = []
    for image in images:
        folder = folder_of(image.name) + "/"
        if image.name not in excluded and folder not in excluded:
            kept.append(image)
    return kept


def _listed(images: list[LabelledImage], file: Path, issues: IssueLog) -> list[LabelledImage]:
    finder = ImageFinder([image.name for image in images])
    with raising_data_errors(file):
        names, missing = read_list(file.parent, file.name, lambda line: finder.find(line, ""))
    for line in missing:
        issues.add(LISTED_BUT_MISSING, line)
    listed = set(names)
    return [image for image in images if image.name in listed]


def _labels_are_upright(contents: dict[str, Any], sizes: dict[Id, tuple[int, int]]) -> bool:
    """Return whether labels are for upright images, although they state the stored ``sizes``.

    Label Studio's COCO export is like that. Boxes that fit only one way show it for other tools.
    """
    fit_only = set()
    for record in contents["annotations"]:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            width, height = sizes[normalize_id(record["image_id"])]  # type: ignore[index]
            x, y, box_width, box_height = map(float, record["bbox"])
            right, bottom = 0.98 * (x + box_width), 0.98 * (y + box_height)
            fits_upright = right <= height and bottom <= width
            if fits_upright != (right <= width and bottom <= height):
                fit_only.add(fits_upright)
    return fit_only == {True} if fit_only else "Label Studio" in str(contents.get("info"))


def _load_export(
    source: DatasetSource, issues: IssueLog
) -> tuple[dict[str, list[Any]], set[int], str]:
    """Return an export's COCO records, the ids of images with faulty labels, and its folder."""
    from .registry import open_export  # Training on COCO needs no other format's reader.

    export = open_export(source, issues)
    records = export.read()
    return records.to_coco(), records.faulty_ids, str(export.tree.root)


def _load_coco_file(source: DatasetSource) -> dict[str, list[Any]]:
    if source.images is not None and not Path(source.images).is_dir():
        raise BadSample(coco_issues.NO_FILE, f"{source.images} is not a folder")
    try:
        contents = json.loads(Path(source.labels).read_bytes())
    except OSError as error:
        raise BadSample(coco_issues.NO_FILE, error.strerror or "") from error
    except RecursionError as error:
        raise BadSample(coco_issues.TOO_DEEP) from error
    except UnicodeDecodeError as error:
        raise BadSample(coco_issues.NOT_UNICODE, f"at byte {error.start}") from error
    except ValueError as error:
        raise BadSample(coco_issues.NOT_JSON, str(error)) from error
    if not isinstance(contents, dict):
        raise BadSample(
            coco_issues.NOT_COCO, f"it holds a {type(contents).__name__}, not an object"
        )
    if contents.get("annotations") is None:  # As in a test set without labels.
        contents["annotations"] = []
    for name in ("images", "categories", "annotations"):
        if not isinstance(contents.get(name), list):
            raise BadSample(coco_issues.NOT_COCO, f"it has no {name!r} list")
    return contents


def holdout_split(images: list[LabelledImage], holdout: Holdout | None) -> list[LabelledImage]:
    """Return the images in the holdout's part, stratified so that both parts get objects."""
    names = [image.name for image in images]
    paths = [image.path for image in images]
    has_objects = [bool(image.objects) for image in images]
    return list(compress(images, in_split(names, holdout, paths, has_objects)))


def require_objects(coco: LabelSet) -> None:
    """Log an error if there are no objects, unless another error already explains why."""
    if not coco.issues.errors and not any(image.objects for image in coco.images):
        classes = f"classes {coco.classes!r:.200}"
        coco.issues.add(coco_issues.NO_OBJECTS, f"{len(coco.images)} usable images, {classes}")
