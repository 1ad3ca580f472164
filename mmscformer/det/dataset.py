"""mmdet's COCO data set, on our reader."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from PIL import Image

from ..data.classes import checked_classes
from ..data.findings import raise_errors
from ..data.holdout import Holdout
from ..data.pictures import WHITE_16_BIT, read_picture
from ..data.remembered import checked_once
from ..data.survey import Survey
from ..data.transforms import replace_steps, with_our_loader
from ..errors import ConfigError
from .formats.coco_pictures import Object, Picture
from .formats.coco_reader import Coco, CocoSource, no_cycle_collection, read_coco, require_objects
from .lazy_masks import LoadLazyAnnotations
from .objects import draw_labelled

SOURCE_KEY = "coco_source"


class _Names(list[str]):
    """A config's list of classes, to which mmdet's confusion_matrix.py can add its tuple."""

    def __add__(self, other: Iterable[str]) -> list[str]:  # type: ignore[override]
        return [*self, *other]


@DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """CocoDataset that repairs what has one reading, and refuses the rest before training.

    It takes CocoDataset's arguments, and the options that docs/data.md lists.
    """

    def __init__(
        self,
        *,
        pipeline: Sequence[Any] = (),
        boxes_from_masks: bool = False,
        crowd_as_objects: bool = False,
        ignore_exif: bool = False,
        skip_other_classes: bool = False,
        skip_bad: bool = False,
        holdout: Holdout | None = None,
        white: int = WHITE_16_BIT,
        label_format: str = "coco",
        split: str = "train",
        lazy_init: bool = False,
        **kwargs: Any,
    ) -> None:
        steps = with_our_loader(pipeline, ignore_exif, white)
        kept = ("with_bbox", "with_label", "with_mask", "poly2mask", "box_type")
        steps = replace_steps(steps, "LoadAnnotations", {"type": LoadLazyAnnotations}, kept)
        super().__init__(pipeline=steps, lazy_init=True, **kwargs)
        if self.backend_args or self.return_classes or self.data_prefix.get("seg"):
            raise ConfigError(
                "CheckedCocoDataset reads boxes and masks from local files. For backend_args, "
                "return_classes or semantic maps, use type='CocoDataset' with type='CocoMetric'."
            )
        self.white = white
        self.source = CocoSource(
            self.ann_file,
            self.data_prefix.get("img", "") if label_format == "coco" else None,
            checked_classes(self._metainfo.get("classes")),
            masks=any(isinstance(step, Mapping) and step.get("with_mask") for step in pipeline),
            boxes_from_masks=boxes_from_masks,
            crowd_as_objects=crowd_as_objects,
            ignore_exif=ignore_exif,
            skip_other_classes=skip_other_classes,
            skip_bad=skip_bad,
            holdout=holdout and Holdout(**holdout),
            label_format=label_format,
            split=split,
            white=white,
        )
        if self.test_mode:  # The loop hands metainfo to the metric, which so reads as we do.
            self._metainfo[SOURCE_KEY] = asdict(self.source)
            if isinstance(self._metainfo["classes"], list):
                self._metainfo["classes"] = _Names(self._metainfo["classes"])
        if not lazy_init:
            self.full_init()

    def full_init(self) -> None:
        with no_cycle_collection():
            super().full_init()

    def _read(self, decode: bool = False) -> Coco:
        coco = read_coco(self.source, decode)
        if not self.test_mode:
            require_objects(coco)
        return coco

    def load_data_list(self) -> list[dict[str, Any]]:
        with checked_once(*self.source.place) as checks:
            coco = self._read()
        self.files_digest = checks.digest
        if self.source.label_format != "coco":  # There is no one file that would show a change.
            self.files_digest += _digest_of_labels(coco.pictures)
        raise_errors(coco.findings)
        coco.findings.log_notes()
        self.cat_ids = coco.category_ids
        self._labelled_ids = {picture.id for picture in coco.pictures if picture.objects}
        return [
            _data_info(picture) for picture in coco.pictures if self.test_mode or picture.can_train
        ]

    def filter_data(self) -> list[dict[str, Any]]:
        rules = {} if self.test_mode else self.filter_cfg or {}
        return [
            info
            for info in self.data_list
            if (info["img_id"] in self._labelled_ids or not rules.get("filter_empty_gt"))
            and min(info["width"], info["height"]) >= rules.get("min_size", 0)
        ]

    def survey(self) -> Survey:
        """Read everything, every picture's pixels included, without raising for faults."""
        coco = self._read(decode=True)
        require_objects(coco)
        counts = np.zeros((3, len(coco.classes)), int)
        for picture in coco.pictures:
            counts[0, list({each.label for each in picture.trained_objects})] += 1
            for each in picture.objects:
                counts[1 + each.is_crowd, each.label] += each.is_crowd or each.is_learnable
        pictures = [each for each in coco.pictures if self.test_mode or self._trains(each)]
        return Survey(
            coco.findings,
            [picture.path for picture in pictures],
            coco.classes,
            dict(zip(("pictures", "objects", "crowd regions"), counts.tolist(), strict=True)),
            lambda index: self._draw(pictures[index], coco.classes),
        )

    def _trains(self, picture: Picture) -> bool:
        skips_empty = (self.filter_cfg or {}).get("filter_empty_gt")
        return bool(picture.objects) if skips_empty else picture.can_train

    def _draw(self, picture: Picture, classes: Sequence[str]) -> Image.Image:
        pixels = read_picture(picture.path, self.source.ignore_exif, self.white)
        return draw_labelled(pixels, picture, classes, self.source.masks)


def _digest_of_labels(pictures: list[Picture]) -> str:
    digest = hashlib.sha256()
    for picture in pictures:
        digest.update(ascii(picture.objects).encode())
    return digest.hexdigest()


def _instance(found: Object) -> dict[str, Any]:
    instance = {
        "ignore_flag": int(found.is_crowd),
        "bbox": found.corners,
        "bbox_label": found.label,
    }
    return instance if found.mask is None else {**instance, "mask": found.mask}


def _data_info(picture: Picture) -> dict[str, Any]:
    objects, picture.objects = picture.objects + picture.ignored, []  # Freed picture by picture.
    return {
        "img_path": picture.path,
        "img_id": picture.id,
        "seg_map_path": None,
        "height": picture.height,
        "width": picture.width,
        "instances": [_instance(each) for each in objects if each.is_learnable],
    }
