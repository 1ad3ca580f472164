"""The one reader of a detector's labels, behind training, scoring, ``init`` and ``check-data``."""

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
from .annotations import AnnotationReader, check_as_a_whole
from .coco import Key, key_of, read_categories
from .detect import open_export
from .export_issues import NO_SPLIT
from .images import LabelledImage, read_images
from .records import CocoSource

# Other formats never state these.
_OF_COCO_ALONE = (
    coco_issues.BOX_FROM_MASK,
    coco_issues.IDS_RENUMBERED,
    coco_issues.NO_AREA,
    coco_issues.NO_CROWD_FLAG,
    coco_issues.NO_SIZE,
)


class Coco(NamedTuple):
    """A file's contents. Use them only if ``issues`` has no errors."""

    classes: list[str]
    category_ids: list[Key | None]  # The file's id for each class that it has.
    images: list[LabelledImage]
    issues: IssueLog


def read_coco(source: CocoSource, decode: bool = False) -> Coco:
    """Read, repair and check a file, without changing it. ``decode`` reads every image whole."""
    issues = IssueLog(source.ann_file, source.skip_bad)
    decode = decode or source.skip_bad  # Or an image that is broken inside would be kept.
    is_coco, folder = source.label_format == "coco", source.images
    with no_cycle_collection():
        try:
            if is_coco:
                contents, faulty = _load(source), set[int]()
            else:
                contents, faulty, folder = _load_export(source, issues)
        except BadSample as error:
            issues.add(replace(error.fault, severity=Severity.FATAL), error.detail)
            return Coco(list(source.classes or []), [], [], issues)
        records = contents["annotations"]
        uses = Counter(key_of(each.get("category_id")) for each in records if type(each) is dict)
        categories = read_categories(
            contents["categories"], uses, source.classes, source.skip_other_classes, issues
        )
        by_id = read_images(
            contents["images"], folder, source.ignore_exif, decode, issues, source.white
        )
        for key in faulty:
            by_id[key].is_faulty = True
        AnnotationReader(source, categories, by_id, issues).read_all(records)
    for fault in () if is_coco else _OF_COCO_ALONE:
        issues.forget(fault)

    images = [image for image in by_id.values() if not image.is_faulty]
    check_as_a_whole(images, categories.classes, issues)
    if len({type(image.id) for image in images}) > 1:  # pycocotools sorts them.
        for image in images:
            image.id = str(image.id)
    id_by_label = {label: key for key, label in reversed(categories.label_by_id.items())}
    ids = [id_by_label.get(label) for label in range(len(categories.classes))]
    return Coco(categories.classes, ids, holdout_split(images, source.holdout), issues)


@contextmanager
def no_cycle_collection() -> Iterator[None]:
    """Millions of new lists would set the collector off again and again, to find nothing."""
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
    """COCO's records, the ids of the images whose labels are faulty, and their folder."""
    path = Path(source.ann_file).absolute()
    export = open_export(path, source.label_format, issues)
    if source.split not in export.splits:
        raise BadSample(NO_SPLIT, f"{source.split!r}; it has {list(export.splits)}")
    records = export.read(source.split, source.classes, source.ignore_exif)
    return records.contents(), records.faulty, str(path if path.is_dir() else path.parent)


def _load(source: CocoSource) -> dict[str, list[Any]]:
    if source.images is not None and not Path(source.images).is_dir():
        raise BadSample(coco_issues.NO_FILE, f"{source.images} is no folder")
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
            raise BadSample(coco_issues.NOT_COCO, f"it has no list {name!r}")
    return contents


def holdout_split(images: list[LabelledImage], holdout: Holdout | None) -> list[LabelledImage]:
    """Images with and without objects are split apart, so that both parts get objects."""
    names, paths = [each.name for each in images], [each.path for each in images]
    kinds = [bool(each.objects) for each in images]
    return list(compress(images, in_split(names, holdout, paths, kinds)))


def require_objects(coco: Coco) -> None:
    """File an error if there is nothing to learn from or to score, and no reason on file yet."""
    if not coco.issues.errors and not any(image.objects for image in coco.images):
        classes = f"classes {coco.classes!r:.200}"
        coco.issues.add(coco_issues.NO_OBJECTS, f"{len(coco.images)} usable images, {classes}")
