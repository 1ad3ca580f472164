"""Runs a block of the teacher, and keeps what the student's layers are fitted to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..convnext import is_ordinary_pixel, mlp_input
from ..least_squares import as_rows

_CHUNK = 16  # Images in one forward pass.
SEARCH_PIXELS = 8_000  # Enough of the sample to rank neurons, or to fit one 3x3 kernel.


@dataclass
class TeacherBlock:
    """A teacher's block, and its activations at a sample of pixels as (pixels, channels).

    Attributes:
        module: The timm block.
        input_map: Its (B, C, H, W) input.
        sampled: The indices of the sampled pixels.
        mlp_inputs: The input of its MLP.
        mlp_importance: See ``ConvNeXtTeacher.importance``.
        importance: The same for its output.
        before_mlp: The block's input beside its MLP's, both weighted by importance. The student's
            stream has to hold both when its SFFN reads it.
        outputs: Its output, weighted by importance.
    """

    module: Any
    input_map: Tensor
    sampled: Tensor
    mlp_inputs: Tensor
    mlp_importance: Tensor
    importance: Tensor
    before_mlp: Tensor
    outputs: Tensor

    def sample(self, feature_map: Tensor) -> Tensor:
        """Return the sampled pixels of another (B, C, H, W) feature map of the same size."""
        return as_rows(feature_map)[self.sampled]


def in_chunks(function: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """Apply a layer to a few images at a time, which bounds its hidden activations."""
    outputs = [function(chunk) for chunk in batch.split(_CHUNK)]
    return torch.cat(outputs).contiguous(memory_format=torch.channels_last)


def run_teacher_block(
    block: Any, input_map: Tensor, stage: int, importance: dict[nn.Module, Tensor], sample_size: int
) -> tuple[TeacherBlock, Tensor]:
    """Return the block's activations at a random sample of pixels, and its whole output."""
    output_map = in_chunks(block, input_map)
    outputs = as_rows(output_map)
    (candidates,) = is_ordinary_pixel(outputs, stage).nonzero(as_tuple=True)
    chosen = torch.randperm(len(candidates))[:sample_size]
    sampled = candidates[chosen.to(candidates.device)]
    mlp_inputs = as_rows(in_chunks(partial(mlp_input, block), input_map))[sampled]
    weighted_inputs = as_rows(input_map)[sampled] @ importance[block]
    record = TeacherBlock(
        module=block,
        input_map=input_map,
        sampled=sampled,
        mlp_inputs=mlp_inputs,
        mlp_importance=importance[block.norm],
        importance=importance[block],
        before_mlp=torch.cat([weighted_inputs, mlp_inputs @ importance[block.norm]], 1),
        outputs=outputs[sampled] @ importance[block],
    )
    return record, output_map
