"""Reads features from inside a model, ours or timm's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..backbones import StagedBackbone
from ..backbones.sca import SpatialCoordinationAttention
from ..errors import ConfigError
from ..extras import require
from ..loading.ours_or_timm import Subject


class Taps:
    """A model's four stages. For timm's, a stage is one of its last four feature maps."""

    def __init__(self, subject: Subject, block: int = -1) -> None:
        self.subject, self.block = subject, block
        self.network: Any = subject.trunk.model
        self.is_ours = isinstance(subject.trunk.model, StagedBackbone)
        listed = getattr(self.network, "feature_info", [])
        self._levels = [level["module"] for level in getattr(listed, "info", listed)][-4:]
        self.num_stages: int = (
            getattr(self.network, "num_stages", 0) if self.is_ours else len(self._levels)
        )
        if not self.num_stages:
            raise ConfigError(f"{subject.name} has no backbone of ours, and no timm feature_info.")

    def _block(self, stage: int) -> Any:
        if not 0 <= stage < self.num_stages:
            raise ConfigError(f"{self.subject.name} has stages 0 to {self.num_stages - 1} only.")
        if not self.is_ours:
            return self.network.get_submodule(self._levels[stage])
        blocks = self.network.blocks_of(stage)
        if not -len(blocks) <= self.block < len(blocks):
            raise ConfigError(
                f"Stage {stage} of {self.subject.name} has blocks 0 to {len(blocks) - 1}, and no "
                f"block {self.block}. Choose another --block or --stage."
            )
        return blocks[self.block]

    def _as_map(self, output: Tensor) -> Tensor:
        if output.ndim == 3:  # A transformer's tokens, after any class token.
            side = math.isqrt(output.shape[1] - getattr(self.network, "num_prefix_tokens", 0))
            return output[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
        is_channels_last = str(getattr(self.network, "output_fmt", "")).endswith("NHWC")
        return output.permute(0, 3, 1, 2) if is_channels_last else output

    @torch.no_grad()
    def _watch(self, modules: Mapping[Any, nn.Module], pictures: Tensor) -> dict[Any, Any]:
        """Each module's input and output. Copied, as later layers may work in place."""
        seen = {}

        def recorder(key: object) -> Callable[..., None]:
            return lambda _, inputs, output: seen.update({key: (inputs[0], output.clone())})

        handles = [module.register_forward_hook(recorder(key)) for key, module in modules.items()]
        try:
            self.subject.trunk(pictures)
        finally:
            for handle in handles:
                handle.remove()
        return seen

    def _title(self, stage: int) -> str:
        if not self.is_ours:
            return f"stage {stage}, after {self._levels[stage]}"
        return f"stage {stage}, mixer {self.block % len(self.network.blocks_of(stage))}"

    def features(self, stages: list[int], pictures: Tensor) -> dict[str, Tensor]:
        """By title: for ours the output of the block's mixer, and for timm's the stage's."""
        blocks = {stage: self._block(stage) for stage in stages}
        modules = {stage: each.mixer if self.is_ours else each for stage, each in blocks.items()}
        seen = self._watch(modules, pictures)
        return {self._title(stage): self._as_map(seen[stage][1]) for stage in stages}

    def inside_sca(self, stage: int, pictures: Tensor) -> dict[str, Tensor]:
        """Empty unless the block's mixer is an SCA."""
        sca = getattr(self._block(stage), "mixer", None)
        if not isinstance(sca, SpatialCoordinationAttention):
            return {}
        pools = zip(sca.descriptors.pool_sizes, sca.descriptors.projs, strict=True)
        parts = {f"{rows}x{columns} descriptor": proj for (rows, columns), proj in pools}
        seen = self._watch({"sca": sca, "V": sca.value, **parts}, pictures)
        (x, output), value = seen["sca"], seen["V"][1]
        descriptors = {name: seen[name][1] for name in parts}
        mixed = sca.mix(sca.attention(x), value)
        return {"input": x, **descriptors, "V": value, "Y": mixed, "output": output}

    def grad_cam(self, stage: int, pictures: Tensor) -> dict[str, np.ndarray]:
        """The maps at the block's output, their classes, and the similarity of the pictures.

        A classifier's map is for its best class. Other models have no class, which is given as
        -1: the map is for the length of their pooled last feature.
        """
        block, classifier = self._block(stage), self.subject.classifier
        pooled = self._as_map(self._watch({0: block}, pictures)[0][1]).mean((2, 3))
        model = classifier or _PooledLength(self.subject.trunk)
        if getattr(self.network, "num_prefix_tokens", 0):
            # Only the class token leaves the last block, so the others get no gradient there.
            block = getattr(block, "norm1", block)
        maps, classes = [], []
        with require("pytorch_grad_cam").GradCAM(model, [block], self._as_map) as cam:
            for picture in pictures:
                maps.append(cam(picture[None].clone().requires_grad_(), targets=None)[0])
                classes.append(int(cam.outputs.argmax()) if classifier else -1)
        similarity = F.normalize(pooled) @ F.normalize(pooled).T
        return dict(cam=np.stack(maps), classes=np.array(classes), similarity=similarity.numpy())


class _PooledLength(nn.Module):
    def __init__(self, trunk: nn.Module) -> None:
        super().__init__()
        self.trunk = trunk

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.trunk(pictures)
        pooled = features[-1].mean((2, 3)) if isinstance(features, tuple) else features
        return pooled.norm(dim=1, keepdim=True)
