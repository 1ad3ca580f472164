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

from ...data.findings import Faulty, Findings, Severity
from ...data.holdout import Holdout, in_part
from . import coco_faults as faults
from .coco_annotations import AnnotationReader
from .coco_categories import Key, key_of, read_categories
from .coco_patterns import check_as_a_whole
from .coco_pictures import Picture, read_pictures
from .export_faults import NO_SPLIT
from .exports import open_export
from .source import CocoSource as CocoSource

# Other formats never state these.
_OF_COCO_ALONE = (
    faults.BOX_FROM_MASK,
    faults.IDS_RENUMBERED,
    faults.NO_AREA,
    faults.NO_CROWD_FLAG,
    faults.NO_SIZE,
)


class Coco(NamedTuple):
    """A file's contents. Use them only if ``findings`` has no errors."""

    classes: list[str]
    category_ids: list[Key | None]  # The file's id for each class that it has.
    pictures: list[Picture]
    findings: Findings


def read_coco(source: CocoSource, decode: bool = False) -> Coco:
    """Read, repair and check a file, without changing it. ``decode`` reads every picture whole."""
    findings = Findings(source.ann_file, source.skip_bad)
    decode = decode or source.skip_bad  # Or a picture that is broken inside would be kept.
    is_coco, folder = source.label_format == "coco", source.images
    with no_cycle_collection():
        try:
            if is_coco:
                contents, faulty = _load(source), set[int]()
            else:
                contents, faulty, folder = _load_export(source, findings)
        except Faulty as error:
            findings.add(replace(error.fault, severity=Severity.FATAL), error.detail)
            return Coco(list(source.classes or []), [], [], findings)
        records = contents["annotations"]
        uses = Counter(key_of(each.get("category_id")) for each in records if type(each) is dict)
        categories = read_categories(
            contents["categories"], uses, source.classes, source.skip_other_classes, findings
        )
        by_id = read_pictures(
            contents["images"], folder, source.ignore_exif, decode, findings, source.white
        )
        for key in faulty:
            by_id[key].is_faulty = True
        AnnotationReader(source, categories, by_id, findings).read_all(records)
    for fault in () if is_coco else _OF_COCO_ALONE:
        findings.forget(fault)

    pictures = [picture for picture in by_id.values() if not picture.is_faulty]
    check_as_a_whole(pictures, categories.classes, findings)
    if len({type(picture.id) for picture in pictures}) > 1:  # pycocotools sorts them.
        for picture in pictures:
            picture.id = str(picture.id)
    id_by_label = {label: key for key, label in reversed(categories.label_by_id.items())}
    ids = [id_by_label.get(label) for label in range(len(categories.classes))]
    return Coco(categories.classes, ids, held_out_part(pictures, source.holdout), findings)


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
    source: CocoSource, findings: Findings
) -> tuple[dict[str, list[Any]], set[int], str]:
    """COCO's records, the ids of the pictures whose labels are faulty, and their folder."""
    path = Path(source.ann_file).absolute()
    export = open_export(path, source.label_format, findings)
    if source.split not in export.splits:
        raise Faulty(NO_SPLIT, f"{source.split!r}; it has {list(export.splits)}")
    records = export.read(source.split, source.classes, source.ignore_exif)
    return records.contents(), records.faulty, str(path if path.is_dir() else path.parent)


def _load(source: CocoSource) -> dict[str, list[Any]]:
    if source.images is not None and not Path(source.images).is_dir():
        raise Faulty(faults.NO_FILE, f"{source.images} is no folder")
    try:
        contents = json.loads(Path(source.ann_file).read_bytes())
    except OSError as error:
        raise Faulty(faults.NO_FILE, error.strerror or "") from error
    except RecursionError as error:
        raise Faulty(faults.TOO_DEEP) from error
    except UnicodeDecodeError as error:
        raise Faulty(faults.NOT_UNICODE, f"at byte {error.start}") from error
    except ValueError as error:
        raise Faulty(faults.NOT_JSON, str(error)) from error
    if not isinstance(contents, dict):
        raise Faulty(faults.NOT_COCO, f"it holds a {type(contents).__name__}, not an object")
    if contents.get("annotations") is None:  # As in a test set without labels.
        contents["annotations"] = []
    for name in ("images", "categories", "annotations"):
        if not isinstance(contents.get(name), list):
            raise Faulty(faults.NOT_COCO, f"it has no list {name!r}")
    return contents


def held_out_part(pictures: list[Picture], holdout: Holdout | None) -> list[Picture]:
    """Pictures with and without objects are split apart, so that both parts get objects."""
    names, paths = [each.name for each in pictures], [each.path for each in pictures]
    kinds = [bool(each.objects) for each in pictures]
    return list(compress(pictures, in_part(names, holdout, paths, kinds)))


def require_objects(coco: Coco) -> None:
    """File an error if there is nothing to learn from or to score, and no reason on file yet."""
    if not coco.findings.errors and not any(picture.objects for picture in coco.pictures):
        classes = f"classes {coco.classes!r:.200}"
        coco.findings.add(faults.NO_OBJECTS, f"{len(coco.pictures)} usable pictures, {classes}")
