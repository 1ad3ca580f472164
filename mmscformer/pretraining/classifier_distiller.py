"""A classifier that learns a frozen ConvNeXt's feature maps and its logits."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..backbones.norms import PooledLayerNorm
from ..checkpoint.load_timm import Normalised, load_timm_model
from ..checkpoint.widening import widen
from ..errors import ConfigError
from .blending import mixup, mosaic
from .convnext import ConvNeXtTeacher, is_convnext_classifier, is_ordinary_pixel
from .distiller import MEAN, STD
from .feature_targets import SecondTeacherLoss, cosine_distance
from .layer_settings import set_layer
from .least_squares import as_rows, regress

_CHUNK = 16
_NORM_IMAGES = 128
_FIT_PIXELS = 40_000


class _StageLoss(nn.Module):
    """The share of a teacher's feature map that a linear function of the student's leaves out.

    Both are compared after ``projection``, which weights the teacher's channels by importance.
    """

    projection: Tensor
    mean: Tensor

    def __init__(self, stage: int, width: int, teacher_width: int) -> None:
        super().__init__()
        self.stage = stage
        self.adapter = nn.Linear(width, teacher_width)
        self.register_buffer("projection", torch.eye(teacher_width))
        self.register_buffer("mean", torch.zeros(teacher_width))

    def fit(self, rows: Tensor, teacher_rows: Tensor, importance: Tensor) -> None:
        """Give the targets a mean of 0 and a variance of 1, and fit the adapter to them."""
        self.mean.copy_(teacher_rows.mean(0))
        self.projection.copy_(importance / (teacher_rows @ importance).var(0).mean().sqrt())
        set_layer(self.adapter, *regress(rows, (teacher_rows - self.mean) @ self.projection))

    def forward(self, feature_map: Tensor, teacher_map: Tensor) -> Tensor:
        teacher_rows = as_rows(teacher_map)
        targets = (teacher_rows - self.mean) @ self.projection
        errors = (self.adapter(as_rows(feature_map)).float() - targets.float()).square().mean(1)
        return (errors * is_ordinary_pixel(teacher_rows, self.stage)).mean()


@MODELS.register_module()
class ClassifierDistiller(BaseModel):
    """Trains ``backbone`` and a classifier on it to imitate a ConvNeXt. Call ``calibrate`` first.

    ``backbone``, ``neck`` and ``head`` have the keys of the bundled ImageNet configs.

    Args:
        backbone: The student's config.
        teacher: A timm ConvNeXt, as ``load_timm_model`` takes it.
        stage_weights: The weight of each feature map's loss.
        cosine_weight: The weight of the cosine distance between the centred logits. Unlike a
            divergence, it does not reward a weak student for shrinking its features.
        divergence_weight: The weight of the KL divergence, which makes the logits calibrated.
        mosaic: The fraction of the batch to replace with mosaics of four crops.
        mixup: The fraction of crops to apply mixup to. Teacher and student see the same images.
        second_teacher: Any staged timm model. The student's feature maps also learn to predict its
            own, as in ``FeatureDistiller``.
        second_weights: The weight of that loss on each feature map.
    """

    mean_logits: Tensor
    _has_trained_classifier = False

    def __init__(
        self,
        backbone: Mapping[str, Any],
        teacher: str,
        stage_weights: Sequence[float] = (0.1, 0.2, 1.0, 0.5),
        cosine_weight: float = 1.0,
        divergence_weight: float = 0.1,
        mosaic: float = 0.0,
        mixup: float = 0.0,
        second_teacher: str | None = None,
        second_weights: Sequence[float] = (0.0, 1.0, 1.0, 1.0),
    ) -> None:
        super().__init__()
        model = load_timm_model(teacher)
        if not is_convnext_classifier(model):
            raise ConfigError(f"{teacher} is not a ConvNeXt with a classifier.")
        self.teacher_name = teacher
        # In a tuple, the teacher stays out of checkpoints, optimisers and train().
        self._teacher = (ConvNeXtTeacher(model),)
        self.stage_weights = tuple(stage_weights)
        self.cosine_weight = cosine_weight
        self.divergence_weight = divergence_weight
        self.mosaic = mosaic
        self.mixup = mixup
        self.normalise = Normalised(nn.Identity(), MEAN, STD)
        self.backbone = MODELS.build(dict(backbone))
        widths = self.backbone.out_channels
        self.neck = PooledLayerNorm(widths[-1])
        self.head = nn.ModuleDict({"fc": nn.Linear(widths[-1], model.num_classes)})
        self.stage_losses: Any = nn.ModuleList()
        for stage, teacher_width in enumerate(self._teacher[0].widths):
            self.stage_losses.append(_StageLoss(stage, widths[stage], teacher_width))
        self.second_loss = None
        if second_teacher is not None:
            strides = self.backbone.out_strides
            self.second_loss = SecondTeacherLoss(second_teacher, strides, widths, second_weights)
        self.register_buffer("mean_logits", torch.zeros(model.num_classes))

    @property
    def teacher(self) -> ConvNeXtTeacher:
        """The frozen teacher, on the student's device."""
        (teacher,) = self._teacher
        if next(teacher.parameters()).device != self.mean_logits.device:
            teacher.to(self.mean_logits.device)
        return teacher

    def classifier_state(self) -> dict[str, Tensor]:
        """Return the tensors that make the backbone a classifier."""
        state = self.state_dict()
        return {key: state[key] for key in state if key.startswith(("neck.", "head."))}

    def keep_classifier(self, state: Mapping[str, Tensor]) -> None:
        """Load the classifier of the network that the backbone was copied or grown from.

        ``calibrate`` then leaves it as it is. One that lacks the teacher's classes is ignored.
        """
        wanted = self.classifier_state()
        if wanted.keys() <= state.keys() and len(state["head.fc.bias"]) == len(self.mean_logits):
            widened = {key: widen(state[key], wanted[key].shape) for key in wanted}
            self.load_state_dict(widened, strict=False)
            self._has_trained_classifier = True

    def _student(self, pixels: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the feature maps after their output norms, and the classifier's input."""
        stem_output = self.backbone.forward_stem(self.normalise(pixels))
        feature_maps = self.backbone.forward_stages(stem_output)
        (pooled,) = self.neck(feature_maps)
        norms = self.backbone.out_norms.values()
        return [norm(x) for norm, x in zip(norms, feature_maps, strict=True)], pooled

    def forward(
        self, inputs: Tensor, data_samples: None = None, mode: str = "loss"
    ) -> dict[str, Tensor] | Tensor:
        """Return the losses for (B, 3, H, W) RGB values from 0 to 255, or else the logits."""
        pixels = inputs / 255
        if mode == "loss":
            pixels = mixup(mosaic(pixels, self.mosaic), self.mixup)
        feature_maps, pooled = self._student(pixels)
        logits = self.head["fc"](pooled).float()
        if mode != "loss":
            return logits
        with torch.no_grad():
            teacher_maps, teacher_logits = self.teacher(pixels)
        losses = {}
        for stage, stride in enumerate(self.backbone.out_strides):
            loss = self.stage_losses[stage](feature_maps[stage], teacher_maps[stage])
            losses[f"loss_stride{stride}"] = self.stage_weights[stage] * loss
        if self.second_loss is not None:
            losses["loss_second_teacher"] = self.second_loss(feature_maps, pixels)
        distance = cosine_distance(self._centred(logits), self._centred(teacher_logits))
        losses["loss_cosine"] = self.cosine_weight * distance
        probabilities = teacher_logits.float().softmax(1)
        divergence = F.kl_div(logits.log_softmax(1), probabilities, reduction="batchmean")
        losses["loss_divergence"] = self.divergence_weight * divergence
        return losses

    def _centred(self, logits: Tensor) -> Tensor:
        differences = logits.float() - self.mean_logits
        return differences - differences.mean(1, keepdim=True)

    @torch.no_grad()
    def calibrate(self, pixels: Tensor, importance: dict[nn.Module, Tensor]) -> None:
        """Fit the losses' adapters and the classifier to the backbone as it is now.

        Args:
            pixels: (B, 3, H, W) images, as RGB from 0 to 1.
            importance: The result of ``teacher.importance``.
        """
        self.eval()
        chunks = pixels.split(_CHUNK)
        _centre_norms(self.backbone, self.normalise(pixels[:_NORM_IMAGES]))
        pairs: list[list[tuple[Tensor, Tensor]]] = [[] for _ in self.stage_losses]
        pooled, last_means, logits = [], [], []
        for chunk in chunks:
            feature_maps, chunk_pooled = self._student(chunk)
            teacher_maps, chunk_logits = self.teacher(chunk)
            pooled.append(chunk_pooled)
            last_means.append(feature_maps[-1].mean((2, 3)))
            logits.append(chunk_logits)
            for stage, stage_pairs in enumerate(pairs):
                rows, teacher_rows = as_rows(feature_maps[stage]), as_rows(teacher_maps[stage])
                (ordinary,) = is_ordinary_pixel(teacher_rows, stage).cpu().nonzero(as_tuple=True)
                kept = ordinary[torch.randperm(len(ordinary))[: _FIT_PIXELS // len(chunks)]]
                stage_pairs.append((rows[kept], teacher_rows[kept]))
        for stage, stage_pairs in enumerate(pairs):
            rows, teacher_rows = map(torch.cat, zip(*stage_pairs, strict=True))
            last_block = self.teacher.model.stages[stage].blocks[-1]
            self.stage_losses[stage].fit(rows, teacher_rows, importance[last_block])
        self.mean_logits.copy_(torch.cat(logits).mean(0))
        if not self._has_trained_classifier:
            self._fit_classifier(torch.cat(pooled), torch.cat(last_means))

    def _fit_classifier(self, pooled: Tensor, last_means: Tensor) -> None:
        """Fit the classifier to what the last adapter and the teacher's classifier give together.

        That is nearly a linear function of ``pooled``, so it takes far fewer images to fit than
        the teacher's own logits would.
        """
        last = self.stage_losses[-1]
        features = last.adapter(last_means) @ last.projection.inverse() + last.mean
        model = self.teacher.model
        estimated = model.forward_head(model.norm_pre(features[:, :, None, None]))
        set_layer(self.head["fc"], *regress(pooled, estimated))


def _centre_norms(backbone: nn.Module, images: Tensor) -> None:
    """Give each BatchNorm the statistics of these images, without changing what it computes.

    Training then starts from the same function, although it uses each batch's own statistics.
    """

    def centre(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        slope = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias += slope * (mean - norm.running_mean)
        norm.weight.copy_(slope * (variance + norm.eps).sqrt())
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    with ExitStack() as hooks:
        for module in backbone.modules():
            if isinstance(module, _BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(centre))
        backbone(images)
