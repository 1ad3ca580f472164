"""Finds the folders of pictures and masks in a segmentation set."""

from pathlib import Path

from ..data.layout import Tree, folder_of, split_of
from ..errors import DataError, some_of

_PICTURES = ("images", "image", "imgs", "img", "img_dir", "jpegimages")
_MASKS = ("masks", "mask", "labels", "label", "annotations", "ann", "ann_dir", "gt")


def split_folders(root: Path) -> dict[str, tuple[Path, Path]]:
    """By split, as in train/images and train/masks, or images/train and masks/train."""
    found: dict[str, tuple[set[str], set[str]]] = {}
    for folder in set(map(folder_of, Tree(root).pictures)):
        parts, split = folder.split("/"), split_of(folder)
        for kind, words in enumerate((_PICTURES, _MASKS)):
            marks = [i for i, part in enumerate(parts) if part.lower() in words or split_of(part)]
            if any(part.lower() in words for part in parts):
                top = "/".join(parts[: marks[-1] + 1])
                found.setdefault(split or "train", (set(), set()))[kind].add(top)
    labelled = {split: kinds for split, kinds in found.items() if kinds[1] or split != "test"}
    if "train" not in labelled or any(len(k) != 1 for kinds in labelled.values() for k in kinds):
        seen = sorted(name for kinds in found.values() for kind in kinds for name in kind)
        raise DataError(
            f"{root} does not have one folder of images and one of masks for each split (found: "
            f"{some_of(seen, 6)}). Name them with --train-images and --train-masks."
        )
    return {split: (root / min(a), root / min(b)) for split, (a, b) in labelled.items()}
