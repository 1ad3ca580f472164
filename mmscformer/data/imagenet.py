"""Recognises ImageNet's classes."""

import re
from collections.abc import Sequence

NUM_CLASSES = 1000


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
