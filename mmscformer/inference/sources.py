"""From whatever a program holds a picture as, to 8-bit BGR."""

import os
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from ..data.bit_depth import NEARLY_BLACK
from ..data.findings import Findings, faults_as_errors
from ..data.log import warn
from ..data.pictures import checked_header, from_pillow, read_picture
from ..errors import DataError
from .backend import WHITE_OPTION


def is_several(source: object) -> bool:
    return isinstance(source, list | tuple) or (_is_tensor(source) and source.ndim == 4)  # type: ignore[attr-defined]


def _is_tensor(source: object) -> bool:
    return hasattr(source, "detach")  # Without importing torch.


def as_picture(source: Any, white: int) -> np.ndarray:
    if isinstance(source, str | os.PathLike):
        return _read(os.fspath(source), white)
    if isinstance(source, Image.Image):
        with faults_as_errors("The PIL image"):
            source = from_pillow(ImageOps.exif_transpose(source), white)[..., ::-1]
    elif _is_tensor(source):
        source = _from_tensor(source.detach().cpu())
    elif not isinstance(source, np.ndarray):
        raise DataError(
            f"Expected a path, an array, a PIL image or a tensor, not {type(source).__name__}."
        )
    if source.ndim != 3 or source.shape[2] != 3 or source.dtype != np.uint8 or not source.size:
        raise DataError(f"Expected (H, W, 3) uint8 RGB, not {source.shape} {source.dtype}.")
    return np.ascontiguousarray(source[..., ::-1])


def _from_tensor(tensor: Any) -> np.ndarray:
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel():
        raise DataError(f"Expected a (3, H, W) RGB tensor, not {tuple(tensor.shape)}.")
    if tensor.is_floating_point():
        least, most = float(tensor.min()), float(tensor.max())
        if not -0.01 <= least <= most <= 1.01:
            raise DataError(
                f"A floating-point tensor must run from 0 to 1, not from {least:.3g} to "
                f"{most:.3g}. The model does its own normalising."
            )
        tensor = (tensor.float().clamp(0, 1) * 255).round().byte()
    return tensor.expand(3, -1, -1).permute(1, 2, 0).numpy()


def _read(path: str, white: int) -> np.ndarray:
    with faults_as_errors(path):
        findings = Findings(path)
        checked_header(path, "", True, white, findings)
        if findings.count(NEARLY_BLACK):
            warn(
                f"{path} uses a sixteenth of the 16-bit range or less, so it is nearly black to "
                "this model. If it has fewer bits than the training pictures, say 12, give "
                f"--cfg-options {WHITE_OPTION}=4095."
            )
        return read_picture(path, white=white)
