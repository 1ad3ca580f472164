"""What VOC and LabelMe share: one label file an image, which has to be found."""

from collections.abc import Iterable

from ...data.layout import Tree, base_of, folded, folder_of, split_of, stem_and_suffix
from ...data.validation import BadSample, IssueLog
from . import export_issues

_MASK_WORDS = ("segmentation", "mask", "label_viz", "visualization")


class ImageFinder:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._beside: dict[tuple[str, str], list[str]] = {}
        for name, images in tree.images_by_name.items():
            for image in images:
                self._beside.setdefault((folder_of(image), name), []).append(image)

    def find(self, label_file: str, stated: object) -> str:
        """By the label file's own name, which survives renaming, or else by the one it states."""
        own = folded(stem_and_suffix(base_of(label_file))[0])
        written = folded(base_of(str(stated or "").strip().replace("\\", "/")))
        for name in (own, written, stem_and_suffix(written)[0]):
            found = self._beside.get((folder_of(label_file), name))
            if found := found or self.tree.images_by_name.get(name):
                return _nearest(label_file, found, written)
        raise BadSample(export_issues.NO_IMAGE, f"{stated!s:.100}" if stated else "")


def _nearest(label_file: str, images: list[str], written: str) -> str:
    home = folder_of(label_file)
    parts, split = set(home.split("/")), split_of(home)

    def closeness(image: str) -> tuple[bool, int, bool]:
        folder = folder_of(image)
        is_mask = folder != home and any(word in base_of(folder).lower() for word in _MASK_WORDS)
        return not is_mask, len(parts & set(folder.split("/"))), folded(base_of(image)) == written

    # Splits often number their images alike, so another's would seem to fit.
    own = [each for each in images if not split or split_of(folder_of(each)) in (None, split)]
    if not own:
        raise BadSample(export_issues.NO_IMAGE, f"{images[0]} is of another split")
    best, *others = sorted(own, key=closeness, reverse=True)
    if others and closeness(others[0]) == closeness(best):
        raise BadSample(export_issues.SEVERAL_IMAGES, f"{best} or {others[0]}")
    return best


def note_unlabelled(
    tree: Tree, used: Iterable[str], label_files: Iterable[str], issues: IssueLog
) -> None:
    """Those in the folders of the ``used`` images that no split has labels for."""
    used = set(used)
    folders = set(map(folder_of, used))
    stems = {folded(stem_and_suffix(base_of(name))[0]) for name in label_files}
    for image in tree.images:
        if image not in used and folder_of(image) in folders:
            name = folded(base_of(image))
            if name not in stems and stem_and_suffix(name)[0] not in stems:
                issues.add(export_issues.UNLABELLED, image)
