"""mmseg's Resize, without its half-pixel shift of the label maps."""

from typing import Any

from mmseg.datasets.transforms import Resize
from mmseg.registry import TRANSFORMS

from ..data.label_resizing import resized_labels


@TRANSFORMS.register_module()
class CentredResize(Resize):
    """Resize, with label maps that stay on their picture."""

    def _resize_seg(self, results: dict[str, Any]) -> None:
        for key in results.get("seg_fields", []):
            if results.get(key) is not None:
                results[key] = resized_labels(results[key], results["img_shape"])
