"""A training crop that suits large pictures with few objects."""

from typing import Any

import numpy as np
from mmdet.datasets.transforms import RandomCrop
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class CropWithObject(RandomCrop):
    """RandomCrop that moves to an object if it would hold none. That one loads another picture."""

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
