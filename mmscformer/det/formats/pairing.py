"""Pairs label files with images, for formats with one label file per image (VOC and LabelMe)."""

from collections.abc import Iterable

from ...data.layout import Tree, base_of, fold_name, folder_of, split_of, stem_and_suffix
from ...data.validation import BadSample, IssueLog
from . import export_issues

_MASK_WORDS = ("segmentation", "mask", "label_viz", "visualization")


class ImageFinder:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._by_folder_and_name: dict[tuple[str, str], list[str]] = {}
        for name, images in tree.images_by_name.items():
            for image in images:
                self._by_folder_and_name.setdefault((folder_of(image), name), []).append(image)

    def find(self, label_file: str, stated: object) -> str:
        """Return the image named like the label file, or else the one that the file states.

        The label file's own name comes first, as the stated one goes stale when files are renamed.
        """
        label_stem = fold_name(stem_and_suffix(base_of(label_file))[0])
        stated_name = fold_name(base_of(str(stated or "").strip().replace("\\", "/")))
        for name in (label_stem, stated_name, stem_and_suffix(stated_name)[0]):
            siblings = self._by_folder_and_name.get((folder_of(label_file), name))
            candidates = siblings or self.tree.images_by_name.get(name)
            if candidates:
                return _nearest(label_file, candidates, stated_name)
        raise BadSample(export_issues.NO_IMAGE, f"{stated!s:.100}" if stated else "")


def _nearest(label_file: str, images: list[str], stated_name: str) -> str:
    """Return the image whose folder is most like the label file's, avoiding folders of masks."""
    label_folder = folder_of(label_file)
    parts = set(label_folder.split("/"))
    split = split_of(label_folder)

    def closeness(image: str) -> tuple[bool, int, bool]:
        folder = folder_of(image)
        has_mask_word = any(word in base_of(folder).lower() for word in _MASK_WORDS)
        is_mask = has_mask_word and folder != label_folder
        common_parts = len(parts & set(folder.split("/")))
        return not is_mask, common_parts, fold_name(base_of(image)) == stated_name

    # Splits often reuse file names, so an image of another split must not match.
    candidates = [
        image for image in images if not split or split_of(folder_of(image)) in (None, split)
    ]
    if not candidates:
        raise BadSample(export_issues.NO_IMAGE, f"{images[0]} belongs to another split")
    best, *others = sorted(candidates, key=closeness, reverse=True)
    if others and closeness(others[0]) == closeness(best):
        raise BadSample(export_issues.SEVERAL_IMAGES, f"{best} or {others[0]}")
    return best


def note_unlabelled(
    tree: Tree, used: Iterable[str], label_files: Iterable[str], issues: IssueLog
) -> None:
    """Log the images that share a folder with the ``used`` ones but have no label file."""
    used = set(used)
    folders = set(map(folder_of, used))
    stems = {fold_name(stem_and_suffix(base_of(name))[0]) for name in label_files}
    for image in tree.images:
        if image not in used and folder_of(image) in folders:
            name = fold_name(base_of(image))
            if name not in stems and stem_and_suffix(name)[0] not in stems:
                issues.add(export_issues.UNLABELLED, image)
