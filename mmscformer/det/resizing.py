"""mmdet's Resize, without its half-pixel shift of the masks."""

from typing import Any

from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ..data.label_resizing import resized_labels
from .lazy_masks import RunLengthMasks


@TRANSFORMS.register_module()
class CentredResize(Resize):
    """Resize, with bitmap masks that stay on their objects."""

    def _resize_masks(self, results: dict[str, Any]) -> None:
        masks, shape = results.get("gt_masks"), results["img_shape"][:2]

        def resized(masks: BitmapMasks) -> BitmapMasks:
            return BitmapMasks([resized_labels(mask, shape) for mask in masks.masks], *shape)

        if isinstance(masks, RunLengthMasks):
            results["gt_masks"] = masks.mask_by_mask(resized)
        elif isinstance(masks, BitmapMasks):
            results["gt_masks"] = resized(masks)
        else:
            super()._resize_masks(results)
