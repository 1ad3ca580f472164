"""mmseg datasets that check their files, and the pipeline steps that go with them."""

from collections.abc import Sequence
from pathlib import Path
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
from ..data.source import MASKS, DatasetSource
from ..data.splits import Holdout
from ..data.transforms import replace_image_loader, replace_steps, resize_labels
from ..data.validation import DatasetStats, raise_errors, raising_data_errors
from ..errors import ConfigError
from .label_maps import IGNORE, Encoding, Polygons, read_labels
from .pairing import Pair
from .polygons import read_polygons
from .reader import MaskSet, read_masks, require_two_classes, total_pixels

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
        mask = results.pop("polygons", None) or results["seg_map_path"]
        with raising_data_errors(results["seg_map_path"]):
            results["gt_seg_map"] = read_labels(mask, results["encoding"])
        results["seg_fields"].append("gt_seg_map")
        return results


class _CheckedDataset(BaseSegDataset):
    """What the datasets of masks and of polygons share. A subclass sets ``source``."""

    source: DatasetSource

    def __init__(
        self, pipeline: Sequence[Any], ignore_exif: bool, white: int, **kwargs: Any
    ) -> None:
        metainfo = {**self.METAINFO, **(kwargs.get("metainfo") or {})}
        self.class_names = check_class_names(metainfo.get("classes"))
        self.white = white
        pipeline = replace_image_loader(pipeline, ignore_exif, white)
        pipeline = replace_steps(
            pipeline, "LoadAnnotations", {"type": "LoadLabelMap"}, ("reduce_zero_label",)
        )
        super().__init__(pipeline=pipeline, lazy_init=True, **kwargs)

    def _read(self, decode: bool) -> MaskSet:
        """Read and check the labels. With ``decode``, every image and label map is decoded."""
        raise NotImplementedError

    def load_data_list(self) -> list[dict[str, Any]]:
        with self.source.cached_checks() as cache:
            masks = self._read(decode=False)
        self.files_digest = cache.digest
        raise_errors(masks.issues)
        masks.issues.log_notes()
        shared = dict(
            label_map=None, reduce_zero_label=self.reduce_zero_label, encoding=masks.encoding
        )
        samples = []
        for pair in masks.pairs:
            labels: dict[str, Any] = dict(seg_map_path=str(pair.mask))
            if isinstance(pair.mask, Polygons):
                labels = dict(seg_map_path=self.ann_file, polygons=pair.mask)
            samples.append(dict(img_path=str(pair.image), **labels, seg_fields=[], **shared))
        return samples

    def collect_stats(self) -> DatasetStats:
        """Decode every image and mask, and collect their issues instead of raising them."""
        masks = self._read(decode=True)
        present = (masks.pixels[pair.name] > 0 for pair in masks.pairs)
        return DatasetStats(
            masks.issues,
            [str(pair.image) for pair in masks.pairs],
            self.metainfo["classes"],
            {
                "images": sum(present, np.zeros(masks.encoding.num_classes, int)).tolist(),
                "pixels": total_pixels(masks),
            },
            lambda index: self._draw(masks.pairs[index], masks.encoding),
        )

    def _draw(self, pair: Pair, encoding: Encoding) -> Image.Image:
        image = read_image(pair.image, self.source.ignore_exif, self.white)
        return draw_labels(image, self.metainfo["classes"], read_labels(pair.mask, encoding))


@DATASETS.register_module()
class CheckedSegDataset(_CheckedDataset):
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
        ignored: Sequence[Any] = (),
        threshold: int | None = None,
        alpha: bool = False,
        ignore_exif: bool = False,
        skip_bad: bool = False,
        holdout: Holdout | None = None,
        white: int = WHITE_16_BIT,
        split: str | None = None,
        exclude: Sequence[str] = (),
        lazy_init: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            pipeline, ignore_exif, white, reduce_zero_label=reduce_zero_label, **kwargs
        )
        unsupported = ("ann_file", "img_suffix", "seg_map_suffix", "backend_args")
        if (
            any(map(kwargs.get, unsupported))
            or self.label_map
            or self.ignore_index != IGNORE
            or not self.data_prefix.get("seg_map_path")
        ):
            raise ConfigError(
                f"{type(self).__name__} pairs every image in img_path with a mask in "
                "seg_map_path. For ann_file, suffixes, backend_args, ignore_index, a subset of the "
                "classes or images without masks, use mmseg's own dataset type."
            )
        self.encoding = Encoding(
            len(self.class_names), values, colours, reduce_zero_label, ignored, threshold, alpha
        )
        self.source = DatasetSource(
            self.data_prefix["seg_map_path"],
            self.data_prefix["img_path"],
            label_format=MASKS,
            split=split,
            exclude=exclude,
            holdout=holdout,
            ignore_exif=ignore_exif,
            skip_bad=skip_bad,
            white=white,
        )
        if not lazy_init:
            self.full_init()

    def _read(self, decode: bool) -> MaskSet:
        max_masks = None if decode or self.test_mode else _MASKS_OPENED_AT_START
        masks = read_masks(self.source, self.encoding, max_masks, decode)
        if not self.test_mode:
            require_two_classes(masks)
        return masks


@DATASETS.register_module()
class CheckedPolygonDataset(_CheckedDataset):
    """Draws label maps from objects in any label format. The first class is the background.

    Its arguments locate and read the labels as CheckedCocoDataset's do.
    """

    def __init__(
        self,
        *,
        pipeline: Sequence[Any] = (),
        label_format: str = "coco",
        split: str = "train",
        image_list: str | None = None,
        exclude: Sequence[str] = (),
        ignore_exif: bool = False,
        skip_other_classes: bool = False,
        skip_bad: bool = False,
        holdout: Holdout | None = None,
        white: int = WHITE_16_BIT,
        lazy_init: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(pipeline, ignore_exif, white, **kwargs)
        self.source = DatasetSource(
            self.ann_file,
            self.data_prefix.get("img", "") if label_format == "coco" else None,
            classes=self.class_names,
            ignore_exif=ignore_exif,
            skip_other_classes=skip_other_classes,
            skip_bad=skip_bad,
            holdout=holdout,
            label_format=label_format,
            split=split,
            white=white,
            image_list=image_list and str(Path(self.data_root or "", image_list)),
            exclude=exclude,
        )
        if not lazy_init:
            self.full_init()

    def _read(self, decode: bool) -> MaskSet:
        return read_polygons(self.source, decode)[0]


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
