"""Says what is wrong with a config's model, when it cannot be built."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from ..backbones.staged import StagedBackbone
from ..errors import ConfigError


@contextmanager
def bad_model_explained() -> Iterator[None]:
    """An unknown type gives a KeyError, and an unknown argument a TypeError."""
    try:
        yield
    except (KeyError, TypeError) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise ConfigError(
            f"The config's model cannot be built: {' '.join(map(str, error.args))} "
            f"({type(error).__name__} at {Path(place.filename).name}:{place.lineno})\nCheck the "
            "spelling. When you replace a part with one of another type, give it _delete_=True."
        ) from error


def check_neck_fits(model: nn.Module) -> None:
    """As after a change of ``arch``. Other necks than FPN give ``in_channels`` other meanings."""
    backbone: Any = getattr(model, "backbone", None)
    neck: Any = getattr(model, "neck", None)
    if isinstance(backbone, StagedBackbone) and type(neck).__name__ == "FPN":
        read, widths = slice(neck.start_level, neck.backbone_end_level), list(backbone.out_channels)
        if len(widths) != len(neck.in_channels) or widths[read] != list(neck.in_channels[read]):
            raise ConfigError(
                f"The neck expects maps of {neck.in_channels} channels, and the backbone gives "
                f"{widths}. Set model.neck.in_channels={','.join(map(str, widths))}."
            )
