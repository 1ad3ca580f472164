"""Checks a list of class names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ..class_names import normal_name
from ..errors import ConfigError, some_of


def checked_classes(classes: object) -> list[str]:
    if not isinstance(classes, list | tuple) or not classes:
        raise ConfigError(
            f"The data set needs metainfo=dict(classes=[...]), a list of names, not {classes!r}."
        )
    names = [str(name) for name in classes]
    if repeated := [name for name, count in Counter(map(normal_name, names)).items() if count > 1]:
        raise ConfigError(f"The classes repeat {repeated}. Name each class once.")
    return names


def typed_classes(classes: Sequence[str]) -> list[str]:
    """Names as a person gives them: perhaps with commas between, or as the lines of a file."""
    names = [str(name) for name in classes] if isinstance(classes, list | tuple) else classes
    if isinstance(names, list):
        names = re.split(r"[\r\n]+|,(?! )", names[0]) if len(names) == 1 else names
        names = [name for name in map(normal_name, names) if name]
        if names.count(",") > 1 or (len(names) == 3 and names[1] == ","):
            names = [name for name in names if name != ","]
    return checked_classes(names)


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
        if is_head:
            _check_class_weights(model_cfg, len(classes), place)
        for key, value in model_cfg.items():
            check_head_sizes(value, classes, f"{place}.{key}")


def _check_class_weights(head: Mapping[str, object], classes: int, place: str) -> None:
    for key, background in (("loss", 0), ("loss_decode", 0), ("loss_cls", 1)):
        losses = head.get(key)
        for loss in losses if isinstance(losses, list | tuple) else [losses]:
            if not isinstance(loss, Mapping) or loss.get("use_sigmoid"):
                continue
            weights, wanted = loss.get("class_weight"), classes + background
            if isinstance(weights, list | tuple) and len(weights) != wanted:
                raise ConfigError(
                    f"{place}.{key}.class_weight has {len(weights)} numbers. Give {wanted}: one "
                    f"for each class{', and last one for the background' * background}."
                )
