"""The AGW retrieval model on an SCFormer or IFormer backbone, and its triplet loss."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmengine import dist
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmpretrain.models import GeneralizedMeanPooling
from mmpretrain.structures import DataSample
from torch import Tensor, nn

from ..backbones.registered import StagedBackbone
from ..backbones.scformer import in_fastest_layout
from ..errors import ConfigError
from .datasets import Shot


@MODELS.register_module()
class AGW(BaseModel):
    """A stem for each modality, shared stages, GeM pooling, a BatchNorm and a classifier.

    The backbone's own stem is the visible one. The infrared one starts as a copy of it.

    Args:
        backbone: The config of an SCFormer or an IFormer. It has one output.
        num_identities: The number of people in the training set.
        data_preprocessor: The preprocessor's config, as in ``BaseModel``.
    """

    needs_whole_batch = True  # The triplet loss rules out splitting it into micro-batches.

    def __init__(
        self,
        backbone: Mapping[str, Any],
        num_identities: int,
        data_preprocessor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor)
        self.backbone = MODELS.build(dict(backbone))
        if not isinstance(self.backbone, StagedBackbone):
            raise ConfigError(f"AGW needs an SCFormer or an IFormer, not {backbone['type']}.")
        if len(self.backbone.out_indices) > 1:
            raise ConfigError("AGW reads one feature map. Give its backbone out_indices=3.")
        width = self.backbone.out_channels[-1]
        self.infrared_stem = copy.deepcopy(self.backbone.stem_module())
        self.pool = GeneralizedMeanPooling(p=3.0, clamp=True, p_trainable=False)
        self.neck = nn.SyncBatchNorm(width)  # One process may hold as few as two people.
        self.neck.bias.requires_grad_(False)
        self.classifier = nn.Linear(width, num_identities, bias=False)
        nn.init.normal_(self.classifier.weight, std=0.001)

    def init_weights(self) -> None:
        was_loaded = self.backbone.has_loaded_weights
        self.backbone.init_weights()
        if not was_loaded:
            self.infrared_stem.load_state_dict(self.backbone.stem_module().state_dict())

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        """Load both stems from a checkpoint that has only one, such as a classifier's."""
        if not any(key.startswith(f"{prefix}infrared_stem.") for key in state_dict):
            stem = self.backbone.first_conv_key.partition(".")[0]
            for key in self.infrared_stem.state_dict():
                source = f"{prefix}backbone.{stem}.{key}"
                if source in state_dict:
                    state_dict[f"{prefix}infrared_stem.{key}"] = state_dict[source]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def train(self, mode: bool = True) -> "AGW":
        super().train(mode)
        if mode:  # The backbone's frozen_stages and norm_eval hold for both stems.
            stems = self.infrared_stem.modules(), self.backbone.stem_module().modules()
            for infrared, visible in zip(*stems, strict=True):
                infrared.training = visible.training
        return self

    def _pooled(self, images: Tensor, is_infrared: Tensor) -> Tensor:
        images = in_fastest_layout(images, self.backbone.channels_last)
        pairs = (self.backbone.stem_module(), ~is_infrared), (self.infrared_stem, is_infrared)
        x = torch.cat([stem(images[mask]) for stem, mask in pairs if mask.any()])
        # The visible images now come first, so restore the batch's order.
        x = x[is_infrared.int().argsort(stable=True).argsort()]
        x = in_fastest_layout(x, self.backbone.channels_last)
        stage = self.backbone.out_indices[-1]
        x = self.backbone.forward_stages(x)[stage]
        if self.backbone.out_norms:
            x = self.backbone.out_norms[str(stage)](x)
        return self.pool(x.contiguous().float())

    def forward(
        self, inputs: Tensor, data_samples: Sequence[DataSample], mode: str = "tensor"
    ) -> Tensor | dict[str, Tensor] | Sequence[DataSample]:
        flags = [Shot(*sample.shot).infrared for sample in data_samples]
        pooled = self._pooled(inputs, torch.tensor(flags, device=inputs.device))
        features = self.neck(pooled)
        if mode == "loss":
            labels = torch.cat([sample.gt_label for sample in data_samples])
            return {
                "loss_identity": F.cross_entropy(self.classifier(features), labels),
                "loss_triplet": triplet_loss_over_processes(pooled, labels),
            }
        features = F.normalize(features.float())
        if mode == "tensor":
            return features
        for sample, feature in zip(data_samples, features, strict=True):
            sample.feature = feature
        return data_samples


def weighted_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Return the soft-margin triplet loss, weighted towards far positives and near negatives.

    An anchor counts among its own positives.
    """
    # With the matmul mode, rounding gives an anchor a non-zero distance to itself.
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    is_same = labels[:, None] == labels
    positive = distances.masked_fill(~is_same, -torch.inf).softmax(1)
    negative = (-distances).masked_fill(is_same, -torch.inf).softmax(1)
    return F.softplus(((positive - negative) * distances).sum(1)).mean()


def triplet_loss_over_processes(features: Tensor, labels: Tensor) -> Tensor:
    """Return the loss over all ranks' batches, with the gradient of a single-process run."""
    world_size = dist.get_world_size()
    if world_size == 1:
        return weighted_triplet_loss(features, labels)
    gathered = dist.all_gather(features.detach())
    gathered[dist.get_rank()] = features
    loss = weighted_triplet_loss(torch.cat(gathered), torch.cat(dist.all_gather(labels)))
    # Each rank has only its own samples' gradient. Scale it, as DDP averages instead of summing.
    return world_size * loss - (world_size - 1) * loss.detach()
