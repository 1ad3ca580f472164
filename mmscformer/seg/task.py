"""The segmentation task: how its models predict, are drawn and are exported."""

from collections.abc import Sequence
from pathlib import Path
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
from ..data.source import MASKS, DatasetSource
from ..errors import ConfigError
from ..tasks import Batch, PredictionTask
from .class_files import encoding_by_name, find_class_file
from .evaluator import SegmentationEvaluator
from .polygons import dataset_type, find_semantic_splits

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

    def find_splits(
        self, data: Path, label_format: str | None, **options: Any
    ) -> dict[str, DatasetSource]:
        return find_semantic_splits(data, label_format, **options)

    def adapt_dataset(self, dataset: dict[str, Any], source: DatasetSource, data: Path) -> None:
        if source.label_format != MASKS:
            dataset["type"] = dataset_type(source)
            for key in ("values", "colours", "reduce_zero_label", "ignored", "threshold", "alpha"):
                dataset.pop(key, None)
            return
        if dataset["type"] == "CheckedPolygonDataset":  # Any other type stays, such as ADE20K's.
            dataset["type"] = dataset_type(source)
        classes = (dataset.get("metainfo") or {}).get("classes")
        masks = Path(source.labels)
        folders = [folder for folder in (masks, *masks.parents) if folder.is_relative_to(data)]
        class_file = find_class_file(folders, classes) if classes else None
        if class_file:
            dataset.update(encoding_by_name(*class_file, classes or [], dataset))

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
            segmentation_prediction(
                image, classes, _resize_and_argmax(model, scores, image.shape[:2])
            )
            for scores, image in zip(_logits(model, batch), images, strict=True)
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
                # mmseg's Upsample turns its scale factor into a size, which a trace would fix.
                if isinstance(child, Upsample) and not child.size:
                    options = child.scale_factor, child.mode, child.align_corners
                    setattr(parent, name, nn.Upsample(None, *options))
        return _LogitsAndLabels(model), ["logits", "labels"]

    def export_metadata(self, model: EncoderDecoder) -> dict[str, Any]:
        head = model.decode_head
        test_cfg = model.test_cfg or {}
        preprocessor = model.data_preprocessor
        metadata = {"align_corners": head.align_corners}
        if head.out_channels == 1:
            metadata["threshold"] = head.threshold
        if test_cfg.get("mode") == "slide":
            metadata["windows"] = {
                "size": list(test_cfg["crop_size"]),
                "stride": list(test_cfg["stride"]),
            }
        padding = preprocessor.test_cfg
        if padding:
            # mmseg pads after normalising, so convert its padding value back to a colour.
            mean = getattr(preprocessor, "mean", torch.zeros(3)).flatten()
            std = getattr(preprocessor, "std", torch.ones(3)).flatten()
            colour = (mean + std * preprocessor.pad_val).tolist()
            metadata["padding"] = {
                "multiple": padding.get("size_divisor") or 1,
                "least": list(padding.get("size") or (1, 1)),
                "rgb": colour if preprocessor.channel_conversion else colour[::-1],
            }
        return metadata

    def dummy_sample(self, height: int, width: int) -> SegDataSample:
        labels = torch.zeros(1, height, width, dtype=torch.long)
        labels[:, : height // 2] = 1
        metainfo = dict(img_shape=(height, width), ori_shape=(height, width))
        return SegDataSample(gt_sem_seg=PixelData(data=labels), metainfo=metainfo)


def _resize_and_argmax(model: BaseSegmentor, logits: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Return the label map at ``size``, resizing one class's logits at a time.

    mmseg resizes all classes at once, which takes 14 GB for 150 classes at 24 megapixels.
    """

    def resized(scores: Tensor) -> Tensor:
        if scores.shape == size:
            return scores
        return F.interpolate(
            scores[None, None], size, mode="bilinear", align_corners=model.align_corners
        )[0, 0]

    if len(logits) == 1:  # One probability, for the second of two classes.
        return (resized(logits[0]) > model.decode_head.threshold).byte().cpu().numpy()
    best = resized(logits[0]).clone()
    labels = torch.zeros_like(best, dtype=torch.uint8)
    for label in range(1, len(logits)):
        scores = resized(logits[label])
        torch.maximum(labels, (scores > best).byte() * label, out=labels)
        torch.maximum(best, scores, out=best)
    return labels.cpu().numpy()


def _logits(model: BaseSegmentor, batch: dict[str, Any]) -> list[Tensor]:
    """Return logits at the input size, skipping mmseg's slow post-processing where possible."""
    height, width = size = tuple(batch["inputs"][0].shape[1:])
    for sample in batch["data_samples"]:
        sample.set_metainfo({"ori_shape": size})
    is_flipped = any(sample.get("flip") for sample in batch["data_samples"])
    if type(model) is not EncoderDecoder or model.out_channels == 1 or is_flipped:
        return [sample.seg_logits.data.float() for sample in model.test_step(batch)]
    processed = model.data_preprocessor(batch, False)
    metainfos = [sample.metainfo for sample in processed["data_samples"]]
    logits = model.inference(processed["inputs"], metainfos)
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
