"""What the commands do differently for a segmentor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from mmengine.dataset import BaseDataset
from mmengine.model import BaseModel
from mmengine.structures import PixelData
from mmseg.models import BaseSegmentor, EncoderDecoder
from mmseg.models.utils import Upsample
from mmseg.structures import SegDataSample
from PIL import Image
from torch import Tensor, nn

from ..data.predictions import Prediction, draw_labels, segmentation_prediction
from ..errors import ConfigError
from ..tasks import Batch, PredictionTask
from .evaluator import SegmentationEvaluator

_PLAIN = ("mean", 0.0), ("std", 1.0)


_ADE20K_LAYOUT = """\
To download ADE20K's scene parsing set (1 GB, from http://sceneparsing.csail.mit.edu), run:
  mmscformer download ade20k --data-root {root}
It is laid out as:
  {root}/
    annotations/training/*.png
    annotations/validation/*.png
    images/training/*.jpg
    images/validation/*.jpg"""


class SegmentationTask(PredictionTask):
    name = "segmentor"
    published_layouts = dict.fromkeys(["ADE20KDataset", "CheckedADE20KDataset"], _ADE20K_LAYOUT)

    def predict(
        self,
        model: BaseModel,
        batch: Batch,
        images: Sequence[np.ndarray],
        classes: Sequence[str],
        score_threshold: float,
        top_k: int,
    ) -> list[Prediction]:
        return [
            segmentation_prediction(image, classes, _best_classes(model, scores, image.shape[:2]))
            for scores, image in zip(_scores(model, batch), images, strict=True)
        ]

    def record_prediction(self, sample: SegDataSample, prediction: Prediction) -> None:
        sample.pred_sem_seg = PixelData(data=torch.as_tensor(prediction.labels)[None].long())

    def draw_sample(
        self, sample: SegDataSample, image: np.ndarray, classes: Sequence[str]
    ) -> dict[str, Image.Image]:
        parts = {"labels": sample.get("gt_sem_seg"), "prediction": sample.pred_sem_seg}
        return {
            title: draw_labels(image, classes, pixels.data[0].cpu().numpy())
            for title, pixels in parts.items()
            if pixels is not None
        }

    def evaluator(
        self, datasets: Sequence[BaseDataset], classes: Sequence[str]
    ) -> SegmentationEvaluator:
        return SegmentationEvaluator(datasets, classes)

    def export_module(self, model: BaseSegmentor) -> tuple[nn.Module, list[str]]:
        if type(model) is not EncoderDecoder or hasattr(model.decode_head, "num_queries"):
            raise ConfigError(
                "Only an EncoderDecoder whose head gives a map of logits can be exported. Add "
                "--backbone for its feature maps."
            )
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                # mmseg's own turns its factor into a size, which a trace would keep.
                if isinstance(child, Upsample) and not child.size:
                    options = child.scale_factor, child.mode, child.align_corners
                    setattr(parent, name, nn.Upsample(None, *options))
        return _LogitsAndLabels(model), ["logits", "labels"]

    def export_metadata(self, model: EncoderDecoder) -> dict[str, Any]:
        head, testing, preprocessor = (
            model.decode_head,
            model.test_cfg or {},
            model.data_preprocessor,
        )
        notes = {"align_corners": head.align_corners}
        if head.out_channels == 1:
            notes["threshold"] = head.threshold
        if testing.get("mode") == "slide":
            notes["windows"] = {
                "size": list(testing["crop_size"]),
                "stride": list(testing["stride"]),
            }
        if padding := preprocessor.test_cfg:  # After normalising, and so as another colour.
            mean, std = (getattr(preprocessor, k, torch.full([3], v)).flatten() for k, v in _PLAIN)
            colour = (mean + std * preprocessor.pad_val).tolist()
            notes["padding"] = {
                "multiple": padding.get("size_divisor") or 1,
                "least": list(padding.get("size") or (1, 1)),
                "rgb": colour if preprocessor.channel_conversion else colour[::-1],
            }
        return notes

    def dummy_sample(self, height: int, width: int) -> SegDataSample:
        labels = torch.zeros(1, height, width, dtype=torch.long)
        labels[:, : height // 2] = 1
        metainfo = dict(img_shape=(height, width), ori_shape=(height, width))
        return SegDataSample(gt_sem_seg=PixelData(data=labels), metainfo=metainfo)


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


class _LogitsAndLabels(nn.Module):
    def __init__(self, segmentor: EncoderDecoder) -> None:
        super().__init__()
        self.segmentor = segmentor

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        head = self.segmentor.decode_head
        logits = head(self.segmentor.extract_feat(x))
        scores = F.interpolate(
            logits, x.shape[2:], mode="bilinear", align_corners=head.align_corners
        )
        if head.out_channels == 1:
            return logits, (scores[:, 0].sigmoid() > head.threshold).long()
        return logits, scores.argmax(1)
