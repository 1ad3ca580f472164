"""Checks a list of class names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from ..errors import ConfigError
from ..text import format_list, normalize_name

_HEADS = ("bbox_head", "mask_head", "decode_head", "auxiliary_head", "model.head")
NUM_CLASSES = 1000


def check_class_names(classes: object) -> list[str]:
    if not isinstance(classes, list | tuple) or not classes:
        raise ConfigError(
            f"The dataset needs metainfo=dict(classes=[...]), a list of names, not {classes!r}."
        )
    names = [str(name) for name in classes]
    if repeated := [
        name for name, count in Counter(map(normalize_name, names)).items() if count > 1
    ]:
        raise ConfigError(f"The classes repeat {repeated}. Name each class once.")
    return names


def parse_class_names(classes: Sequence[str]) -> list[str]:
    """Names as a person gives them: perhaps with commas between, or as the lines of a file."""
    names = [str(name) for name in classes] if isinstance(classes, list | tuple) else classes
    if isinstance(names, list):
        names = re.split(r"[\r\n]+|,(?! )", names[0]) if len(names) == 1 else names
        names = [name for name in map(normalize_name, names) if name]
        if names.count(",") > 1 or (len(names) == 3 and names[1] == ","):
            names = [name for name in names if name != ","]
    return check_class_names(names)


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
                f"If they are yours ({format_list(map(repr, classes))}), set it to "
                f"{len(classes)}, in "
                "every head. If not, give each dataset metainfo=dict(classes=[...])."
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


def are_wordnet_ids(classes: Sequence[str] | None) -> bool:
    """As ImageNet's folders are named, whether all of them or some."""
    return bool(classes) and all(re.fullmatch(r"n\d{8}", name) for name in classes or ())


def is_imagenet(classes: Sequence[str] | None, outputs: int) -> bool:
    """Whether the outputs are ImageNet-1K's, in order: named by id, in words, or not at all."""
    if outputs != NUM_CLASSES or not classes:
        return outputs == NUM_CLASSES
    if are_wordnet_ids(classes):
        return (classes[0], classes[-1]) == ("n01440764", "n15075141")
    return classes[0].startswith("tench")
