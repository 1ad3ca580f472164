"""Pipeline steps for detection: loading masks lazily, resizing and cropping."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import LoadAnnotations, RandomCrop, Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ..data.rle import Rle, decode_window, encode
from ..data.transforms import resize_labels
from .formats.shapes import to_rle

LARGE_BYTES = 2**26  # Of all an image's masks. Below it, mmdet's own code runs.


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


@TRANSFORMS.register_module()
class CentredResize(Resize):
    """Resize, with bitmap masks that stay on their objects."""

    def _resize_masks(self, results: dict[str, Any]) -> None:
        masks, shape = results.get("gt_masks"), results["img_shape"][:2]

        def resized(masks: BitmapMasks) -> BitmapMasks:
            return BitmapMasks([resize_labels(mask, shape) for mask in masks.masks], *shape)

        if isinstance(masks, RunLengthMasks):
            results["gt_masks"] = masks.mask_by_mask(resized)
        elif isinstance(masks, BitmapMasks):
            results["gt_masks"] = resized(masks)
        else:
            super()._resize_masks(results)


@TRANSFORMS.register_module()
class CropWithObject(RandomCrop):
    """RandomCrop that moves to an object if it would hold none. That one loads another image."""

    def _crop_data(
        self, results: dict[str, Any], crop_size: tuple[int, int], allow_negative_crop: bool
    ) -> Any:
        is_wanted = ~results["gt_ignore_flags"]
        self._centres = results["gt_bboxes"].centers.numpy()[is_wanted, ::-1]
        self._size = np.array(crop_size)
        is_background = not is_wanted.any()
        return super()._crop_data(results, crop_size, allow_negative_crop or is_background)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        offset = np.random.randint(np.add(margin, 1))
        is_inside = ((self._centres > offset) & (self._centres < offset + self._size)).all(axis=1)
        if len(self._centres) and not is_inside.any():
            centre = self._centres[np.random.randint(len(self._centres))]
            offset = np.clip(centre - np.random.uniform(0.1, 0.9, 2) * self._size, 0, margin)
        return int(offset[0]), int(offset[1])
