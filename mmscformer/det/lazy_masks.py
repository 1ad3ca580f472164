"""Labelled masks that become pixels one at a time, for as long as they are large."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import LoadAnnotations
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ..data.rle import Rle, decode_window, encode
from .formats.coco_shapes import to_rle

LARGE_BYTES = 2**26  # Of all a picture's masks. Below it, mmdet's own code runs.


def _mask_by_mask(method: Callable[..., BitmapMasks]) -> Callable[..., BitmapMasks]:
    def lazily(masks: "RunLengthMasks", *args: Any, **kwargs: Any) -> BitmapMasks:
        return masks.mask_by_mask(lambda one: method(one, *args, **kwargs))

    return lazily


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

    def mask_by_mask(self, change: Callable[[BitmapMasks], BitmapMasks]) -> BitmapMasks:
        """The changed masks: as pixels if they are now small, and else as run lengths again."""
        changed = (change(self[i : i + 1]) for i in range(max(1, len(self))))
        first = next(changed)
        if len(self) * first.height * first.width <= LARGE_BYTES:
            return self.cat([first, *changed])
        rles = [encode(each.masks[0]) for each in chain([first], changed)]
        return RunLengthMasks(rles, first.height, first.width)

    rescale = _mask_by_mask(BitmapMasks.rescale)
    resize = _mask_by_mask(BitmapMasks.resize)
    flip = _mask_by_mask(BitmapMasks.flip)
    pad = _mask_by_mask(BitmapMasks.pad)
    crop = _mask_by_mask(BitmapMasks.crop)

    def crop_and_resize(
        self, bboxes: Any, out_shape: tuple[int, int], inds: Any, *args: Any, **kwargs: Any
    ) -> BitmapMasks:
        """The mask head's targets, for which only the sampled objects are decoded."""
        sampled, places = np.unique(torch.as_tensor(inds).cpu().numpy(), return_inverse=True)
        return BitmapMasks.crop_and_resize(
            self[sampled], bboxes, out_shape, places, *args, **kwargs
        )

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
