"""Builds an SCFormer from a ConvNeXt's weights by least squares, with no training.

Most of a ConvNeXt's weights are in its MLPs, and an SFFN has the same form, so it can take their
neurons. An SCA can be set to act as a depthwise conv, and stands for the teacher's 7x7 conv.

The layers are fitted in order. Each maps the student's actual activations to the teacher's true
ones, so it also corrects what it can of the errors before it. The student's residual stream is
narrower than the teacher's, and holds the linear summary of it that matters most to later layers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...backbones.registered import SCFormer
from ...backbones.scformer import SCFormerArch
from ...console import with_progress
from ..convnext import ConvNeXtTeacher
from ..layer_settings import downsample_of, set_norm, silence_mixer
from .ffns import fit_ffn, fit_spare_ffn
from .mixers import fit_downsample, fit_first_conv, fit_sca
from .teacher_block import TeacherBlock, in_chunks, run_teacher_block

_FIRST_CONV_IMAGES = 64
_MIN_SAMPLE_SIZE = 20_000
_MIN_WIDTH_RATIO = 0.6


def can_inherit(arch: object, convnext: Any, min_width_ratio: float = _MIN_WIDTH_RATIO) -> bool:
    """Return whether each stage has that much of the teacher's width, and half of its blocks."""
    if not isinstance(arch, SCFormerArch):
        return False
    for stage, level in enumerate(convnext.feature_info):
        teacher_width, teacher_depth = level["num_chs"], len(convnext.stages[stage].blocks)
        heirs = _teacher_blocks(arch, stage, teacher_depth)
        is_too_narrow = arch.channels[stage] / teacher_width < min_width_ratio
        if is_too_narrow or 2 * len(heirs) < teacher_depth:
            return False
    return True


def _teacher_blocks(arch: SCFormerArch, stage: int, teacher_depth: int) -> dict[int, int]:
    """Map each student block that stands for a teacher's block to that block's index.

    Those are the blocks that can mix neighbouring pixels across channels: the first, through the
    downsampling conv, and those with an SCA. If there are too few, they are spread evenly.
    """
    mixers = arch.mixers_of(stage)
    heirs = [index for index, mixer in enumerate(mixers) if index == 0 or mixer == "sca"]
    heirs = heirs[:teacher_depth]
    sources = torch.linspace(teacher_depth - 1, 0, len(heirs)).flip(0).round().long()
    return dict(zip(heirs, sources.tolist(), strict=True))


@torch.no_grad()
def inherit(
    student: SCFormer,
    teacher: ConvNeXtTeacher,
    importance: dict[nn.Module, Tensor],
    pixels: Tensor,
    normalise: nn.Module,
) -> None:
    """Set the student's stem and stages from the teacher, and leave it in eval mode.

    Args:
        student: A network with BatchNorm, for which ``can_inherit`` holds.
        teacher: On the same device.
        importance: The result of ``teacher.importance``.
        pixels: (B, 3, H, W) calibration images, as RGB from 0 to 1. H and W are multiples of 32.
        normalise: Turns those into the student's input.
    """
    student.eval()
    fit_first_conv(student.stem[0], normalise(pixels[:_FIRST_CONV_IMAGES]))
    stream = in_chunks(nn.Sequential(normalise, student.stem[0]), pixels)
    teacher_stream = in_chunks(teacher.stem, pixels)
    # Few pixels are left in the last stage, so a larger sample of the others' would gain little.
    sample_size = max(_MIN_SAMPLE_SIZE, 2 * pixels[:, 0, ::32, ::32].numel())
    places = [(stage, i) for stage, depth in enumerate(student.arch.depths) for i in range(depth)]
    for stage, index in with_progress(places, "Inheriting the teacher's weights"):
        teacher_stage = teacher.model.stages[stage]
        sources = _teacher_blocks(student.arch, stage, len(teacher_stage.blocks))
        if index == 0:
            teacher_stream = in_chunks(teacher_stage.downsample, teacher_stream)
            blocks_run = 0
        if index in sources:
            *skipped, module = teacher_stage.blocks[blocks_run : sources[index] + 1]
            blocks_run = sources[index] + 1
            teacher_stream = in_chunks(nn.Sequential(*skipped), teacher_stream)
            source, teacher_stream = run_teacher_block(
                module, teacher_stream, stage, importance, sample_size
            )
        stream = _fit_block(student, stage, index, stream, source, is_spare=index not in sources)


def _fit_block(
    student: SCFormer, stage: int, index: int, stream: Tensor, source: TeacherBlock, is_spare: bool
) -> Tensor:
    """Fit a block, with the layers of its stage before or after it, and return its output.

    A spare block stands for none of the teacher's, and goes on with the previous one's ``source``.
    """
    blocks = student.stages[stage].blocks
    block = blocks[index]
    if index == 0:
        entry = downsample_of(student, stage)
        fit_downsample(entry, stream, source)
        stream = in_chunks(entry, stream)

    if index == 0 or is_spare:
        set_norm(block.norm1, source.sample(stream))
        silence_mixer(block.mixer)
    else:
        fit_sca(block, stream, source)
        stream += in_chunks(nn.Sequential(block.norm1, block.mixer), stream)

    if is_spare:
        fit_spare_ffn(block, source.sample(stream), source)
    else:
        fit_ffn(block, source.sample(stream), source)
    stream += in_chunks(nn.Sequential(block.norm2, block.ffn), stream)

    if block is blocks[-1]:
        set_norm(student.out_norms[str(stage)], source.sample(stream))
    return stream
