"""A CocoDataset that reads and checks its labels with the ``formats`` package."""

import hashlib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from PIL import Image

from ..console import is_main_process
from ..data.bit_depth import WHITE_16_BIT
from ..data.classes import check_class_names
from ..data.formats.images import LabelledImage, Object
from ..data.formats.reader import LabelSet, read_coco, require_objects
from ..data.formats.shapes import to_rle
from ..data.images import read_image
from ..data.predictions import DrawnObject, draw_objects
from ..data.source import DatasetSource
from ..data.splits import Holdout
from ..data.transforms import replace_image_loader, replace_steps
from ..data.validation import DatasetStats, log_once, raise_errors
from ..engine.distributed import holds_on_all_ranks
from ..errors import ConfigError, DataError
from ..extras import gc_disabled
from .sample_cache import CachedSamples, SampleCache
from .transforms import LoadLazyAnnotations

SOURCE_KEY = "coco_source"
_CACHED_ATTRIBUTES = ("cat_ids", "files_digest", "image_files", "notes")


class _Names(list[str]):
    """A list of class names that accepts ``+ tuple``, as mmdet's confusion_matrix.py needs."""

    def __add__(self, other: Iterable[str]) -> list[str]:  # type: ignore[override]
        return [*self, *other]


@DATASETS.register_module()
class CheckedCocoDataset(CocoDataset):
    """A CocoDataset that repairs unambiguous label errors and refuses the rest before training.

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
        image_list: str | None = None,
        columns: Mapping[str, str] | None = None,
        exclude: Sequence[str] = (),
        lazy_init: bool = False,
        **kwargs: Any,
    ) -> None:
        steps = replace_image_loader(pipeline, ignore_exif, white)
        kept_args = ("with_bbox", "with_label", "with_mask", "poly2mask", "box_type")
        steps = replace_steps(steps, "LoadAnnotations", {"type": LoadLazyAnnotations}, kept_args)
        super().__init__(pipeline=steps, lazy_init=True, **kwargs)
        if self.backend_args or self.return_classes or self.data_prefix.get("seg"):
            raise ConfigError(
                "CheckedCocoDataset reads boxes and masks from local files. For backend_args, "
                "return_classes or semantic maps, use type='CocoDataset' with type='CocoMetric'."
            )
        self.white = white
        self._stamps: dict[str, list[int]] = {}  # Of the checked images, until they are cached.
        self.source = DatasetSource(
            self.ann_file,
            self.data_prefix.get("img", "") if label_format == "coco" else None,
            classes=check_class_names(self._metainfo.get("classes")),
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
            image_list=image_list and str(Path(self.data_root or "", image_list)),
            columns=dict(columns or {}),
            exclude=list(exclude),
        )
        if self.test_mode:  # The metric receives the metainfo, and reads the same labels from it.
            self._metainfo[SOURCE_KEY] = asdict(self.source)
            if isinstance(self._metainfo["classes"], list):
                self._metainfo["classes"] = _Names(self._metainfo["classes"])
        if not lazy_init:
            self.full_init()

    def full_init(self) -> None:
        if self._fully_initialized:
            return
        cache = None
        # A subclass may read or filter in its own way.
        is_plain = type(self) is CheckedCocoDataset and self.serialize_data
        if is_plain and not self.proposal_file and SampleCache.is_worthwhile(self.source):
            cache = SampleCache(self.source, (self.test_mode, self.filter_cfg, self._indices))
        with gc_disabled():
            cached = cache and cache.load()
            if holds_on_all_ranks(cached is not None) and cached:
                self._restore(cached)
                return
            super().full_init()
            stamps, self._stamps = self._stamps, {}
            # A file that has only just changed has no stamp, as it could change again unnoticed.
            if cache and is_main_process() and stamps.keys() >= set(self.image_files):
                attributes = {name: getattr(self, name) for name in _CACHED_ATTRIBUTES}
                cache.save(CachedSamples(self.data_bytes, self.data_address, attributes, stamps))

    def _restore(self, cached: CachedSamples) -> None:
        self.data_bytes, self.data_address = cached.data_bytes, cached.data_address
        for name in _CACHED_ATTRIBUTES:
            setattr(self, name, cached.attributes[name])
        self._fully_initialized = True
        log_once(self.notes)

    def _serialize_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Do as the parent does, but without its garbage collection, which finds nothing here."""
        self.image_files = [info["img_path"] for info in self.data_list]
        pickles = [pickle.dumps(info, protocol=4) for info in self.data_list]
        self.data_list.clear()
        if not pickles:
            raise ValueError("There are no samples to serialise.")
        ends = np.cumsum([len(pickled) for pickled in pickles], dtype=np.int64)
        return np.frombuffer(b"".join(pickles), np.uint8), ends

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            return super().__getitem__(index)
        except Exception as error:
            # mmengine raises a bare Exception when the pipeline drops every sample that it tries.
            if type(error) is not Exception or self.test_mode:
                raise
            raise DataError(
                f"The training pipeline left no object in {self.max_refetch:,} images in a row of "
                f"{self.ann_file}. Resizing has probably made them less than a pixel wide: raise "
                "`scale` in the config, or give init a larger --size."
            ) from error

    def _read(self, decode: bool = False) -> LabelSet:
        coco = read_coco(self.source, decode)
        if not self.test_mode:
            require_objects(coco)
        return coco

    def load_data_list(self) -> list[dict[str, Any]]:
        with self.source.cached_checks() as checks:
            coco = self._read()
        self.files_digest = checks.digest
        if self.source.label_format != "coco":  # No single annotation file would reveal a change.
            self.files_digest += _labels_digest(coco.images)
        raise_errors(coco.issues)
        self.notes = coco.issues.notes
        log_once(self.notes)
        self._stamps = {path: stamp for path, (stamp, _) in checks.entries.items()}
        self.cat_ids = coco.category_ids
        self._labelled_ids = {image.id for image in coco.images if image.objects}
        return [_data_info(image) for image in coco.images if self.test_mode or image.can_train]

    def filter_data(self) -> list[dict[str, Any]]:
        filter_cfg = {} if self.test_mode else self.filter_cfg or {}
        return [
            info
            for info in self.data_list
            if (info["img_id"] in self._labelled_ids or not filter_cfg.get("filter_empty_gt"))
            and min(info["width"], info["height"]) >= filter_cfg.get("min_size", 0)
        ]

    def collect_stats(self) -> DatasetStats:
        """Read all labels and decode every image. Errors in the data are returned, not raised."""
        coco = self._read(decode=True)
        require_objects(coco)
        image_counts, object_counts, crowd_counts = ([0] * len(coco.classes) for _ in range(3))
        for image in coco.images:
            for label in {obj.label for obj in image.trained_objects}:
                image_counts[label] += 1
            for obj in image.objects:
                if obj.is_crowd:
                    crowd_counts[obj.label] += 1
                elif obj.is_learnable:
                    object_counts[obj.label] += 1
        images = [
            image for image in coco.images if self.test_mode or self._is_used_for_training(image)
        ]
        return DatasetStats(
            coco.issues,
            [image.path for image in images],
            coco.classes,
            {"images": image_counts, "objects": object_counts, "crowd regions": crowd_counts},
            lambda index: self._draw(images[index], coco.classes),
        )

    def _is_used_for_training(self, image: LabelledImage) -> bool:
        skips_empty = (self.filter_cfg or {}).get("filter_empty_gt")
        return bool(image.objects) if skips_empty else image.can_train

    def _draw(self, image: LabelledImage, classes: Sequence[str]) -> Image.Image:
        pixels = read_image(image.path, self.source.ignore_exif, self.white)
        return draw_labelled(pixels, image, classes, self.source.masks)


def _labels_digest(images: list[LabelledImage]) -> str:
    digest = hashlib.sha256()
    for image in images:
        digest.update(ascii(image.objects).encode())
    return digest.hexdigest()


def _instance(obj: Object) -> dict[str, Any]:
    instance = {
        "ignore_flag": int(obj.is_crowd),
        "bbox": obj.corners,
        "bbox_label": obj.label,
    }
    return instance if obj.mask is None else {**instance, "mask": obj.mask}


def _data_info(image: LabelledImage) -> dict[str, Any]:
    """Convert an image to mmdet's data info. This empties ``image.objects``, to save memory."""
    objects = image.objects + image.ignored
    image.objects = []
    return {
        "img_path": image.path,
        "img_id": image.id,
        "seg_map_path": None,
        "height": image.height,
        "width": image.width,
        "instances": [_instance(obj) for obj in objects if obj.is_learnable],
    }


def draw_labelled(
    pixels: np.ndarray, image: LabelledImage, classes: Sequence[str], masks: bool
) -> Image.Image:
    regions = [obj._replace(label=len(classes), is_crowd=False) for obj in image.ignored]
    objects = [
        DrawnObject(
            obj.label,
            obj.corners,
            to_rle(obj.mask, image.width, image.height) if obj.mask and masks else None,
            "(ignored)" if obj.is_crowd else "",
        )
        for obj in image.objects + regions
    ]
    names = [*classes, "(ignored)"] if regions else classes
    return draw_objects(pixels, names, objects, always_boxes=True)
