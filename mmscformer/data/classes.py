"""Parses and checks class names, and checks that a model's heads match them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources

from ..errors import ConfigError
from ..extras import require
from ..text import format_list, normalize_name

_HEAD_KEYS = ("bbox_head", "mask_head", "decode_head", "auxiliary_head", "model.head")
NUM_IMAGENET_CLASSES = 1000
MAX_CLASSES = 25_000


def check_class_names(classes: object) -> list[str]:
    if not isinstance(classes, list | tuple) or not classes:
        raise ConfigError(
            f"The dataset needs metainfo=dict(classes=[...]), a list of names, not {classes!r}."
        )
    if len(classes) > MAX_CLASSES:
        raise ConfigError(f"There are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}.")
    names = [str(name) for name in classes]
    # A stored model may have two classes whose names differ only by a kind of space.
    counts = Counter(unicodedata.normalize("NFC", name.strip()) for name in names)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise ConfigError(f"The classes repeat {repeated}. Name each class once.")
    return names


def parse_class_names(classes: Sequence[str]) -> list[str]:
    """Return clean class names from user input, which may separate them by commas or newlines."""
    names = [str(name) for name in classes] if isinstance(classes, list | tuple) else classes
    if isinstance(names, list):
        names = re.split(r"[\r\n]+|,(?! )", names[0]) if len(names) == 1 else names
        names = [name for name in map(normalize_name, names) if name]
        if names.count(",") > 1 or (len(names) == 3 and names[1] == ","):
            names = [name for name in names if name != ","]
    return check_class_names(names)


def _predicts_other_classes(part: Mapping[str, object]) -> bool:
    """A panoptic model divides the classes among its heads, and STDC's head finds boundaries."""
    return "panoptic_fusion_head" in part or str(part.get("type")).endswith("STDCHead")


def check_head_sizes(model_cfg: object, classes: Sequence[str], key_path: str = "model") -> None:
    """Refuse a head of the wrong size early. It would otherwise fail in the loss or the metric."""
    if isinstance(model_cfg, list | tuple):
        for position, item in enumerate(model_cfg):
            check_head_sizes(item, classes, f"{key_path}.{position}")
    elif isinstance(model_cfg, Mapping) and not _predicts_other_classes(model_cfg):
        size = model_cfg.get("num_classes", len(classes))
        is_head = key_path.rstrip(".0123456789").endswith(_HEAD_KEYS)
        if is_head and not model_cfg.get("class_agnostic"):
            if size != len(classes):
                raise ConfigError(
                    f"{key_path}.num_classes is {size}, but the data has {len(classes)} classes. "
                    f"If these are your classes ({format_list(map(repr, classes))}), set it to "
                    f"{len(classes)} in every head. If not, give each dataset "
                    "metainfo=dict(classes=[...])."
                )
            _check_class_weights(model_cfg, len(classes), key_path)
        for key, value in model_cfg.items():
            check_head_sizes(value, classes, f"{key_path}.{key}")


def _check_class_weights(head: Mapping[str, object], num_classes: int, key_path: str) -> None:
    for key, background in (("loss", 0), ("loss_decode", 0), ("loss_cls", 1)):
        losses = head.get(key)
        for loss in losses if isinstance(losses, list | tuple) else [losses]:
            if not isinstance(loss, Mapping) or loss.get("use_sigmoid"):
                continue
            weights = loss.get("class_weight")
            expected = num_classes + background
            if isinstance(weights, list | tuple) and len(weights) != expected:
                extra = ", then one for the background" if background else ""
                raise ConfigError(
                    f"{key_path}.{key}.class_weight has {len(weights)} numbers. Give {expected}: "
                    f"one per class{extra}."
                )


def wnids(subset: str = "imagenet") -> list[str]:
    """Return the WordNet ids of imagenet, imagenet_a or imagenet_r, in label order."""
    listing = resources.files(require("timm.data")) / "_info" / f"{subset}_synsets.txt"
    return listing.read_text().split()


def are_wordnet_ids(classes: Sequence[str] | None) -> bool:
    """Return whether every name is a WordNet id, like the names of ImageNet's folders."""
    return bool(classes) and all(re.fullmatch(r"n\d{8}", name) for name in classes or ())


def is_imagenet(classes: Sequence[str] | None, outputs: int) -> bool:
    """Return whether the outputs are ImageNet-1K's, in order. 1000 unnamed outputs qualify."""
    if outputs != NUM_IMAGENET_CLASSES or not classes:
        return outputs == NUM_IMAGENET_CLASSES
    if are_wordnet_ids(classes):
        return (classes[0], classes[-1]) == ("n01440764", "n15075141")
    return classes[0].startswith("tench")
