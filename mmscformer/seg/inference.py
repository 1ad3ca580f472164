"""Runs a segmentor on pictures, with never more than one full-size score map in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.structures import PixelData
from mmseg.models import FPN, BaseSegmentor, EncoderDecoder, FPNHead
from mmseg.structures import SegDataSample
from PIL import Image
from torch import Tensor

from ..deploy.fused_heads import fuse_after_backbone
from ..results.regions import draw_labels, prediction_of_labels
from ..tasks.interface import Prediction


def quicken_inference(model: Any) -> None:
    neck: Any = getattr(model, "neck", None)
    head: Any = getattr(model, "decode_head", None)
    if type(neck) is FPN and type(head) is FPNHead:
        fuse_after_backbone(model.backbone, neck, head)
        # Classes are compared a map at a time, which wants each whole in memory.
        head.conv_seg.register_forward_hook(lambda *call: call[2].contiguous())


def _best_classes(model: BaseSegmentor, logits: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """mmseg enlarges all the classes' scores at once: 14 GB for 150 at 24 megapixels."""

    def enlarged(scores: Tensor) -> Tensor:
        if scores.shape == size:
            return scores
        return F.interpolate(
            scores[None, None], size, mode="bilinear", align_corners=model.align_corners
        )[0, 0]

    if len(logits) == 1:  # One probability, for the second of two classes.
        return (enlarged(logits[0]) > model.decode_head.threshold).byte().cpu().numpy()
    best = enlarged(logits[0]).clone()
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for label in range(1, len(logits)):
        scores = enlarged(logits[label])
        torch.maximum(labels, (scores > best).byte() * label, out=labels)
        torch.maximum(best, scores, out=best)
    return labels.cpu().numpy()


def _scores(model: BaseSegmentor, batch: dict[str, Any]) -> list[Tensor]:
    """At the inputs' size. mmseg's own ending is slow, so it is skipped where it adds nothing."""
    height, width = size = tuple(batch["inputs"][0].shape[1:])
    for sample in batch["data_samples"]:
        sample.set_metainfo({"ori_shape": size})
    is_flipped = any(sample.get("flip") for sample in batch["data_samples"])
    if type(model) is not EncoderDecoder or model.out_channels == 1 or is_flipped:
        return [sample.seg_logits.data.float() for sample in model.test_step(batch)]
    ready = model.data_preprocessor(batch, False)
    logits = model.inference(ready["inputs"], [each.metainfo for each in ready["data_samples"]])
    return list(logits[..., :height, :width].float())


def predict_batch(
    model: BaseSegmentor,
    batch: dict[str, Any],
    pictures: Sequence[np.ndarray],
    classes: Sequence[str],
    **_: object,
) -> list[Prediction]:
    return [
        prediction_of_labels(picture, classes, _best_classes(model, scores, picture.shape[:2]))
        for scores, picture in zip(_scores(model, batch), pictures, strict=True)
    ]


def record_prediction(sample: SegDataSample, prediction: Prediction) -> None:
    sample.pred_sem_seg = PixelData(data=torch.as_tensor(prediction.labels)[None].long())


def draw_sample(
    sample: SegDataSample, picture: np.ndarray, classes: Sequence[str]
) -> dict[str, Image.Image]:
    """A tested sample's labels, if it has any, and its prediction."""
    parts = {"labels": sample.get("gt_sem_seg"), "prediction": sample.pred_sem_seg}
    return {
        title: draw_labels(picture, classes, pixels.data[0].cpu().numpy())
        for title, pixels in parts.items()
        if pixels is not None
    }
