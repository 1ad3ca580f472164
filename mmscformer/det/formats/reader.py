"""Reads a detector's labels in any format, for training, scoring, ``init`` and ``check-data``."""

import gc
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from ...data.splits import Holdout, in_split
from ...data.validation import BadSample, IssueLog, Severity
from . import coco_issues
from .annotations import AnnotationReader, check_dataset
from .coco import Id, normalize_id, read_categories
from .export_issues import NO_SPLIT
from .images import LabelledImage, read_images
from .records import CocoSource
from .registry import open_export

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


def read_coco(source: CocoSource, decode: bool = False) -> LabelSet:
    """Read, repair and check one split's labels. The files are never changed.

    Errors in the labels are collected in the result's ``issues``. With ``decode``, every image is
    decoded in full, rather than checked by its header and ending.
    """
    issues = IssueLog(source.ann_file, source.skip_bad)
    decode = decode or source.skip_bad  # Only decoding finds the corrupt images to skip.
    is_coco = source.label_format == "coco"
    with gc_disabled():
        try:
            if is_coco:
                contents = _load_coco_file(source)
                faulty_ids: set[int] = set()
                folder = source.images
            else:
                contents, faulty_ids, folder = _load_export(source, issues)
        except BadSample as error:
            issues.add(replace(error.issue, severity=Severity.FATAL), error.detail)
            return LabelSet(list(source.classes or []), [], [], issues)
        records = contents["annotations"]
        counts = Counter(
            normalize_id(record.get("category_id")) for record in records if type(record) is dict
        )
        categories = read_categories(
            contents["categories"], counts, source.classes, source.skip_other_classes, issues
        )
        by_id = read_images(
            contents["images"], folder, source.ignore_exif, decode, issues, source.white
        )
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
    return LabelSet(categories.classes, ids, holdout_split(images, source.holdout), issues)


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Pause garbage collection, which millions of new lists would trigger over and over in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _load_export(
    source: CocoSource, issues: IssueLog
) -> tuple[dict[str, list[Any]], set[int], str]:
    """Return an export's COCO records, the ids of images with faulty labels, and its folder."""
    path = Path(source.ann_file).absolute()
    export = open_export(path, source.label_format, issues)
    if source.split not in export.splits:
        raise BadSample(NO_SPLIT, f"{source.split!r}; it has {list(export.splits)}")
    records = export.read(source.split, source.classes, source.ignore_exif)
    return records.to_coco(), records.faulty_ids, str(path if path.is_dir() else path.parent)


def _load_coco_file(source: CocoSource) -> dict[str, list[Any]]:
    if source.images is not None and not Path(source.images).is_dir():
        raise BadSample(coco_issues.NO_FILE, f"{source.images} is not a folder")
    try:
        contents = json.loads(Path(source.ann_file).read_bytes())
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
