"""mmseg datasets that check their files, and the pipeline steps that go with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmseg.datasets import ADE20KDataset, BaseSegDataset
from mmseg.datasets.transforms import Resize
from mmseg.registry import DATASETS, TRANSFORMS
from PIL import Image

from ..data.bit_depth import WHITE_16_BIT
from ..data.classes import check_class_names
from ..data.images import read_image
from ..data.predictions import draw_labels
from ..data.splits import Holdout
from ..data.transforms import replace_image_loader, replace_steps, resize_labels
from ..data.validation import DatasetStats, raise_errors, raising_data_errors
from ..data.validation_cache import validation_cache
from ..errors import ConfigError
from .label_maps import IGNORE, Encoding, read_labels
from .pairing import Pair
from .reader import MaskSet, MaskSource, read_masks, require_two_classes, total_pixels

# How many training masks are checked up front. The rest are checked as they are loaded.
_MASKS_OPENED_AT_START = 2000


@TRANSFORMS.register_module()
class LoadLabelMap:
    """Replaces mmseg's LoadAnnotations in a CheckedSegDataset's pipeline."""

    def __init__(self, reduce_zero_label: bool | None = None) -> None:
        self.reduce_zero_label = reduce_zero_label

    def __call__(self, results: dict[str, Any]) -> dict[str, Any]:
        if self.reduce_zero_label not in (None, results["reduce_zero_label"]):
            raise ConfigError("reduce_zero_label differs between the dataset and LoadAnnotations.")
        with raising_data_errors(results["seg_map_path"]):
            results["gt_seg_map"] = read_labels(results["seg_map_path"], results["encoding"])
        results["seg_fields"].append("gt_seg_map")
        return results


@DATASETS.register_module()
class CheckedSegDataset(BaseSegDataset):
    """BaseSegDataset that pairs files of any extension, and checks them before training.

    It takes the options that docs/data.md lists, and BaseSegDataset's arguments except for the
    suffixes and ``ann_file``.
    """

    def __init__(
        self,
        *,
        pipeline: Sequence[Any] = (),
        values: Sequence[int] | None = None,
        colours: Sequence[Sequence[int]] | None = None,
        reduce_zero_label: bool = False,
        ignore_exif: bool = False,
        skip_bad: bool = False,
        holdout: Holdout | None = None,
        white: int = WHITE_16_BIT,
        ignored: Sequence[Any] = (),
        lazy_init: bool = False,
        **kwargs: Any,
    ) -> None:
        metainfo = {**self.METAINFO, **(kwargs.get("metainfo") or {})}
        classes = check_class_names(metainfo.get("classes"))
        pipeline = replace_image_loader(pipeline, ignore_exif, white)
        pipeline = replace_steps(
            pipeline, "LoadAnnotations", {"type": "LoadLabelMap"}, ("reduce_zero_label",)
        )
        super().__init__(
            pipeline=pipeline, reduce_zero_label=reduce_zero_label, lazy_init=True, **kwargs
        )
        unsupported = [
            name
            for name in ("ann_file", "img_suffix", "seg_map_suffix", "backend_args")
            if kwargs.get(name)
        ]
        if (
            unsupported
            or self.label_map
            or self.ignore_index != IGNORE
            or not self.data_prefix.get("seg_map_path")
        ):
            raise ConfigError(
                f"{type(self).__name__} pairs every image in img_path with a mask in "
                "seg_map_path. For ann_file, suffixes, backend_args, ignore_index, a subset of the "
                "classes or images without masks, use mmseg's own dataset type."
            )
        self.white = white
        self.encoding = Encoding(len(classes), values, colours, reduce_zero_label, ignored)
        self.source = MaskSource(
            self.data_prefix["img_path"],
            self.data_prefix["seg_map_path"],
            ignore_exif,
            skip_bad,
            holdout,
            white,
        )
        if not lazy_init:
            self.full_init()

    def _read(self, max_masks: int | None, decode: bool = False) -> MaskSet:
        masks = read_masks(self.source, self.encoding, max_masks, decode)
        if not self.test_mode:
            require_two_classes(masks)
        return masks

    def load_data_list(self) -> list[dict[str, Any]]:
        with validation_cache(self.source.images, self.source.masks) as cache:
            masks = self._read(None if self.test_mode else _MASKS_OPENED_AT_START)
        self.files_digest = cache.digest
        raise_errors(masks.issues)
        masks.issues.log_notes()
        shared = dict(
            label_map=None, reduce_zero_label=self.reduce_zero_label, encoding=masks.encoding
        )
        return [
            dict(img_path=str(pair.image), seg_map_path=str(pair.mask), seg_fields=[], **shared)
            for pair in masks.pairs
        ]

    def collect_stats(self) -> DatasetStats:
        """Decode every image and mask, and collect their issues instead of raising them."""
        masks = self._read(None, decode=True)
        present = (masks.pixels[pair.name] > 0 for pair in masks.pairs)
        return DatasetStats(
            masks.issues,
            [str(pair.image) for pair in masks.pairs],
            self.metainfo["classes"],
            {
                "images": sum(present, np.zeros(self.encoding.num_classes, int)).tolist(),
                "pixels": total_pixels(masks),
            },
            lambda index: self._draw(masks.pairs[index], masks.encoding),
        )

    def _draw(self, pair: Pair, encoding: Encoding) -> Image.Image:
        image = read_image(pair.image, self.source.ignore_exif, self.white)
        return draw_labels(image, self.metainfo["classes"], read_labels(pair.mask, encoding))


@DATASETS.register_module()
class CheckedADE20KDataset(CheckedSegDataset):
    """ADE20K's 150 classes, which are numbered from 1 in its masks."""

    METAINFO = ADE20KDataset.METAINFO

    def __init__(self, *, reduce_zero_label: bool = True, **kwargs: Any) -> None:
        super().__init__(reduce_zero_label=reduce_zero_label, **kwargs)


@TRANSFORMS.register_module()
class CentredResize(Resize):
    """A Resize that keeps label maps aligned with their image. See ``resize_labels``."""

    def _resize_seg(self, results: dict[str, Any]) -> None:
        for key in results.get("seg_fields", []):
            if results.get(key) is not None:
                results[key] = resize_labels(results[key], results["img_shape"])
