"""Checks a list of class names."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..errors import ConfigError, some_of


def checked_classes(classes: object) -> list[str]:
    if not isinstance(classes, list | tuple) or not classes:
        raise ConfigError(
            f"The data set needs metainfo=dict(classes=[...]), a list of names, not {classes!r}."
        )
    names = [str(name) for name in classes]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ConfigError(f"The classes repeat {repeated}. Name each class once.")
    return names


_HEADS = ("bbox_head", "mask_head", "decode_head", "auxiliary_head", "model.head")


def check_head_sizes(model_cfg: object, classes: Sequence[str], place: str = "model") -> None:
    """Refuse a head of the wrong size now: it would fail in the loss, or only when scored."""
    if isinstance(model_cfg, list | tuple):
        for position, item in enumerate(model_cfg):
            check_head_sizes(item, classes, f"{place}.{position}")
    elif isinstance(model_cfg, Mapping):
        size = model_cfg.get("num_classes", len(classes))
        is_head = place.rstrip(".0123456789").endswith(_HEADS) and not model_cfg.get(
            "class_agnostic"
        )
        if is_head and size != len(classes):
            raise ConfigError(
                f"{place}.num_classes is {size}, but the data has {len(classes)} classes. "
                f"If they are yours ({some_of(map(repr, classes))}), set it to {len(classes)}, in "
                "every head. If not, give each data set metainfo=dict(classes=[...])."
            )
        for key, value in model_cfg.items():
            check_head_sizes(value, classes, f"{place}.{key}")
