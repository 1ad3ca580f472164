"""Labelled masks that become pixels one at a time, until they have been made small."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ..data.rle import Rle, decode_window
from .formats.coco_shapes import to_rle

LARGE_BYTES = 2**26  # Of all a picture's masks. Below it, mmdet's own code runs.


class RunLengthMasks(BitmapMasks):
    """BitmapMasks with the same results. Other transforms than these decode them all."""

    def __init__(self, rles: Sequence[Rle], height: int, width: int) -> None:
        self.rles, self.height, self.width = list(rles), height, width

    @cached_property
    def masks(self) -> np.ndarray:
        masks = np.zeros((len(self), self.height, self.width), np.uint8)
        for mask, (window, pixels) in zip(masks, map(decode_window, self.rles), strict=True):
            mask[window] = pixels
        return masks

    @property
    def is_decoded(self) -> bool:
        """A transform may then have changed the pixels."""
        return "masks" in vars(self)

    def __len__(self) -> int:
        return len(self.masks if self.is_decoded else self.rles)

    def __getitem__(self, index: Any) -> BitmapMasks:
        if self.is_decoded:
            return super().__getitem__(index)
        chosen = np.atleast_1d(np.arange(len(self))[index])
        return RunLengthMasks([self.rles[i] for i in chosen], self.height, self.width)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[i].masks[0] for i in range(len(self)))

    def rescale(self, *args: Any, **kwargs: Any) -> BitmapMasks:
        return self.cat([BitmapMasks.rescale(each, *args, **kwargs) for each in self._singles()])

    def resize(self, *args: Any, **kwargs: Any) -> BitmapMasks:
        return self.cat([BitmapMasks.resize(each, *args, **kwargs) for each in self._singles()])

    def _singles(self) -> Iterator[BitmapMasks]:
        return (self[i : i + 1] for i in range(max(1, len(self))))

    @classmethod
    def cat(cls, masks: Sequence[BitmapMasks]) -> BitmapMasks:
        return BitmapMasks.cat(masks)


@TRANSFORMS.register_module()
class LoadLazyAnnotations(LoadAnnotations):
    """Takes the place of LoadAnnotations in a CheckedCocoDataset's pipeline."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        height, width = results["ori_shape"]
        if not self.poly2mask or len(results["instances"]) * height * width < LARGE_BYTES:
            return super()._load_masks(results)
        rles = [to_rle(mask, width, height) for mask in self._process_masks(results)]
        results["gt_masks"] = RunLengthMasks(rles, height, width)
        return None
