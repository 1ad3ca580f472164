"""mmdet's Resize, without its half-pixel shift of the masks."""

from typing import Any

import numpy as np
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.mask import BitmapMasks

from ..data.label_resizing import resized_labels


@TRANSFORMS.register_module()
class CentredResize(Resize):
    """Resize, with bitmap masks that stay on their objects."""

    def _resize_masks(self, results: dict[str, Any]) -> None:
        masks, shape = results.get("gt_masks"), results["img_shape"][:2]
        if isinstance(masks, BitmapMasks) and len(masks):
            resized = np.stack([resized_labels(mask, shape) for mask in masks])
            results["gt_masks"] = BitmapMasks(resized, *shape)
        else:
            super()._resize_masks(results)
