"""Pipeline steps for detection: loading masks wrapper, resizing and cropping."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from mmdet.datasets.transforms import LoadAnnotations, RandomCrop, Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ..data.formats.shapes import to_rle
from ..data.rle import Rle, decode_window, encode
from ..data.transforms import resize_labels

# If all of an image's masks take fewer bytes than this as bitmaps, mmdet's own code handles them.
MAX_BITMAP_BYTES = 2**26


def _per_mask(method: Callable[..., BitmapMasks]) -> Callable[..., BitmapMasks]:
    def wrapper(masks: "RunLengthMasks", *args: Any, **kwargs: Any) -> BitmapMasks:
        return masks.map_masks(lambda mask: method(mask, *args, **kwargs))

    return wrapper


class RunLengthMasks(BitmapMasks):
    """BitmapMasks that are stored as RLE, and give the same results.

    The methods defined here decode only the masks that they need. Any other decodes them all.
    """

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
        """Whether the bitmaps exist. A transform may have changed them, making ``rles`` stale."""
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

    def map_masks(self, transform: Callable[[BitmapMasks], BitmapMasks]) -> BitmapMasks:
        """Transform one mask at a time. Return bitmaps if the result is small, and RLE if not."""
        results = (transform(self[i : i + 1]) for i in range(max(1, len(self))))
        first = next(results)
        if len(self) * first.height * first.width <= MAX_BITMAP_BYTES:
            return self.cat([first, *results])
        rles = [encode(result.masks[0]) for result in chain([first], results)]
        return RunLengthMasks(rles, first.height, first.width)

    rescale = _per_mask(BitmapMasks.rescale)
    resize = _per_mask(BitmapMasks.resize)
    flip = _per_mask(BitmapMasks.flip)
    pad = _per_mask(BitmapMasks.pad)
    crop = _per_mask(BitmapMasks.crop)

    def crop_and_resize(
        self, bboxes: Any, out_shape: tuple[int, int], inds: Any, *args: Any, **kwargs: Any
    ) -> BitmapMasks:
        """Return the mask head's targets, decoding only the sampled objects."""
        sampled, inverse = np.unique(torch.as_tensor(inds).cpu().numpy(), return_inverse=True)
        return BitmapMasks.crop_and_resize(
            self[sampled], bboxes, out_shape, inverse, *args, **kwargs
        )

    @classmethod
    def cat(cls, masks: Sequence[BitmapMasks]) -> BitmapMasks:
        return BitmapMasks.cat(masks)


@TRANSFORMS.register_module()
class LoadLazyAnnotations(LoadAnnotations):
    """LoadAnnotations that keeps large masks as RLE. CheckedCocoDataset swaps it in."""

    def _load_masks(self, results: dict[str, Any]) -> None:
        height, width = results["ori_shape"]
        if not self.poly2mask or len(results["instances"]) * height * width < MAX_BITMAP_BYTES:
            return super()._load_masks(results)
        rles = [to_rle(mask, width, height) for mask in self._process_masks(results)]
        results["gt_masks"] = RunLengthMasks(rles, height, width)
        return None


@TRANSFORMS.register_module()
class CentredResize(Resize):
    """Resize that samples bitmap masks at pixel centres, so they stay aligned with the image."""

    def _resize_masks(self, results: dict[str, Any]) -> None:
        masks = results.get("gt_masks")
        shape = results["img_shape"][:2]

        def resized(masks: BitmapMasks) -> BitmapMasks:
            return BitmapMasks([resize_labels(mask, shape) for mask in masks.masks], *shape)

        if isinstance(masks, RunLengthMasks):
            results["gt_masks"] = masks.map_masks(resized)
        elif isinstance(masks, BitmapMasks):
            results["gt_masks"] = resized(masks)
        else:
            super()._resize_masks(results)


@TRANSFORMS.register_module()
class CropWithObject(RandomCrop):
    """RandomCrop that moves an empty crop onto an object, instead of loading another image.

    It picks one of the image's classes and then one of that class's objects, so that a rare class
    is not lost among a common one. The crop holds the whole object, or lies inside a larger one.

    Args:
        move_prob: The probability that it also moves a crop that is not empty.
    """

    def __init__(self, *args: Any, move_prob: float = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.move_prob = move_prob

    def _crop_data(
        self, results: dict[str, Any], crop_size: tuple[int, int], allow_negative_crop: bool
    ) -> Any:
        is_valid = ~results["gt_ignore_flags"]
        # Each object's two corners, as (y, x).
        self._corners = results["gt_bboxes"].numpy()[is_valid].reshape(-1, 2, 2)[..., ::-1]
        self._labels = results["gt_bboxes_labels"][is_valid]
        self._size = np.array(crop_size)
        is_background = not is_valid.any()
        return super()._crop_data(results, crop_size, allow_negative_crop or is_background)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        offset = np.random.randint(np.add(margin, 1))
        centres = self._corners.mean(axis=1)
        is_empty = not ((centres > offset) & (centres < offset + self._size)).all(axis=1).any()
        if len(centres) and (is_empty or np.random.random() < self.move_prob):
            of_one_class = self._corners[self._labels == np.random.choice(np.unique(self._labels))]
            start, end = of_one_class[np.random.randint(len(of_one_class))]
            offset = start + np.random.random(2) * (end - self._size - start)
            offset = offset.round().clip(0, margin)
        return int(offset[0]), int(offset[1])
