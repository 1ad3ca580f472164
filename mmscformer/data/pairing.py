"""Pairs label files with their images, and sorts the pairs into splits.

Every format uses these rules. All paths are relative to a dataset's root, with forward slashes.
Each step is a dictionary lookup, so the time is linear even where many folders reuse file names.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from .images import IMAGE_SUFFIXES
from .layout import (
    base_of,
    common_folder,
    fold_name,
    folder_of,
    read_text,
    split_of,
    stem_and_suffix,
)
from .tree import Tree
from .validation import BadSample, Issue, IssueLog, Severity

NO_IMAGE = Issue(Severity.RECORD, "labels whose image is missing", "Add it, or remove the labels.")
SEVERAL_IMAGES = Issue(
    Severity.RECORD, "labels that match several images", "Rename or remove all but one."
)
SEVERAL_LABELS = Issue(
    Severity.RECORD, "images that have several label files", "Rename or remove all but one."
)
LISTED_BUT_MISSING = Issue(
    Severity.RECORD, "files in a split's list are missing", "Add them, or take them off the list."
)
IN_NO_SPLIT = Issue(Severity.NOTE, "files that belong to no split", "They are not used.")
OTHER_SPLIT = "other"  # For an image that a table puts into a part which is none of the splits.

# Words that say what a folder or file holds, rather than which data it belongs to.
IMAGE_WORDS = frozenset(
    "image images img imgs jpegimages pngimages photos pictures rgb sat leftimg".split()  # noqa: SIM905
)
MASK_WORDS = frozenset(
    "mask masks pedmasks label labels lab annotation annotations annot anno ann gt gtfine truth "  # noqa: SIM905
    "groundtruth seg segmentation segmentations segmentationclass trimaps manual".split()
)
_ROLE_WORDS = IMAGE_WORDS | MASK_WORDS | {"dir", "ground", "xml", "xmls", "json", "jsons", "txt"}
_RENDERED_FOLDER = re.compile(r"(segmentation|mask|trimap|label_viz|visualization)[^/]*$")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it.
_LIST_NAME = re.compile(
    r"(?:autosplit_|split_)?(trainval|train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)"
    r"(?:[_-]?(?:list|images|files|split|set|ids))?\.txt"
)
_SAME_FOLDER, _MATCHING_FOLDER = 0, 1


def words_of(name: str) -> list[str]:
    """Split a path into words and numbers. SegNet's ``trainannot`` counts as two words."""
    spaced = fold_name(name).replace("annot", " annot").replace("leftimg8bit", "leftimg")
    return re.findall(r"[^\W\d_]+|\d+", spaced)


def without_role(name: str) -> tuple[str, ...]:
    """Return what is left to identify a path, so that images/val and labels/valid are equal."""
    return tuple(split_of(word) or word for word in words_of(name) if word not in _ROLE_WORDS)


def stem_of(path: str) -> str:
    return stem_and_suffix(base_of(path))[0]


@lru_cache(maxsize=1024)
def _folder_keys(folder: str) -> list[Hashable]:
    """Return keys that a folder shares with related folders, from the closest relation down."""
    parts = tuple(folder.split("/")) if folder else ()
    identity = without_role(folder)
    keys: list[Hashable] = [("same", folder), ("matching", identity)]
    for depth in reversed(range(len(parts) + 1)):
        keys += [("below", parts[:depth], parts[-1:]), ("below", parts[:depth])]
    return [*keys, "any"]


def _is_rendering(image: str) -> bool:
    """Return whether the image's folder is named like one of masks or drawings."""
    return bool(_RENDERED_FOLDER.search(folder_of(image).lower()))


def _image_keys(image: str) -> list[Hashable]:
    keys = _folder_keys(folder_of(image))
    # A rendered mask has its image's name too, and so is the last choice.
    return [keys[0], keys[-1]] if _is_rendering(image) else keys


def _endings(path: str) -> list[Hashable]:
    parts = tuple(fold_name(path).split("/")[:-1])
    return [parts[start:] for start in range(len(parts) + 1)]


def _splits_served(image: str) -> list[Hashable]:
    """Splits often reuse file names, so an image never serves the labels of another split."""
    split = split_of(folder_of(image))
    return [None, split] if split else [None, "train", "val", "test"]


class Match(NamedTuple):
    distance: int  # 0 is the label's own folder, 1 the matching folder, and more is further away.
    images: list[str]


class ImageFinder:
    """Finds images by name. Of several with one name, it takes the closest to a given folder."""

    def __init__(
        self, images: Collection[str], aliases: Callable[[str], str] | None = None
    ) -> None:
        self.images = set(images)
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._indices: dict[Hashable, dict[Hashable, list[str]]] = {}
        for image in images:
            name = fold_name(base_of(image))
            stem = stem_and_suffix(name)[0]
            alias = aliases(stem) if aliases else upload_aliases(stem)[0]
            for key in (name, stem, alias):  # An alias starts with a slash, which no name can.
                self._by_name[key].append(image)

    def match(
        self, name: str, folder: str, stated_path: str = "", split: str | None = None
    ) -> Match | None:
        """Return the images called ``name`` that are closest to ``folder``."""
        name = fold_name(name)
        split = split_of("/".join(stated_path.split("/")[-3:-1])) or split or split_of(folder)
        images = self._by_name.get(name, [])
        group: tuple[Hashable, ...] = (name,)
        # Each step narrows the images down: to those that have the first key that any has.
        steps: list[tuple[Callable[[str], list[Hashable]], list[Hashable]]]
        steps = [(_splits_served, [split]), (_image_keys, _folder_keys(folder))]
        if "/" in stated_path:
            steps.insert(1, (_endings, _endings(stated_path)))
        for keys_of, wanted in steps:
            index = self._index((group, keys_of), images, keys_of)
            distance = next((i for i, key in enumerate(wanted) if key in index), None)
            if distance is None:
                return None
            images, group = index[wanted[distance]], (*group, wanted[distance])
        return Match(distance or 0, images)

    def _index(
        self, group: Hashable, images: list[str], keys_of: Callable[[str], list[Hashable]]
    ) -> dict[Hashable, list[str]]:
        if group in self._indices:
            return self._indices[group]
        index: dict[Hashable, list[str]] = {}
        for image in images:
            for key in keys_of(image):
                index.setdefault(key, []).append(image)
        if len(images) > 4:  # Smaller ones are quicker to build again than to keep.
            self._indices[group] = index
        return index

    def find_all(self, stated: str, folder: str, split: str | None = None) -> list[str]:
        """Return the images that best fit a name in a file in ``folder``.

        A path that exists as written wins. Then come its file name, that name unquoted as in a
        URL, that name with another suffix, and that name without an upload prefix.
        """
        stated = stated.strip().replace("\\", "/")
        for path in (posixpath.join(folder, stated), stated):
            if posixpath.normpath(path) in self.images:
                return [posixpath.normpath(path)]
        name = base_of(stated)
        stem, suffix = stem_and_suffix(name)

        def is_its_mask(image: str) -> bool:
            has_other_suffix = suffix in IMAGE_SUFFIXES and stem_and_suffix(image)[1] != suffix
            return has_other_suffix and _is_rendering(image)

        for spelling in (name, unquote(name), stem, *upload_aliases(stem), *upload_aliases(name)):
            # A val.csv may well list images that lie in train/, so its split only breaks ties.
            match = self.match(spelling, folder, stated, split)
            match = match or self.match(spelling, folder, stated)
            if match and not all(map(is_its_mask, match.images)):
                return match.images
        return []

    def find(self, stated: str, folder: str, split: str | None = None) -> str:
        """Return the one image of ``find_all``, or raise BadSample if there are more or none."""
        images = self.find_all(stated, folder, split)
        if len(images) > 1:
            raise BadSample(SEVERAL_IMAGES, " or ".join(images[:2]))
        if not images:
            raise BadSample(NO_IMAGE)
        return images[0]


def upload_aliases(stem: str) -> list[str]:
    """Return the key that a file shares with its upload to Label Studio, which renames it."""
    return ["/" + re.sub(r"[^-\w.]", "", _UPLOAD_PREFIX.sub("", stem).replace(" ", "_"))]


class Pairs(NamedTuple):
    label_of: dict[str, str]  # By image.
    unmatched: dict[str, BadSample]  # By label file.


def pair_files(
    labels: Iterable[str],
    finder: ImageFinder,
    other_names: Callable[[str], Iterable[str]] = lambda label: upload_aliases(stem_of(label)),
) -> Pairs:
    """Give each label file one image, and each image at most one label file.

    The file's own name is tried first, and then its ``other_names``. An image in the same folder,
    or in the matching one (labels/a for images/a), wins. One further away is taken only if no
    label file has an image of its folder that way.
    """
    claims: dict[str, list[tuple[tuple[int, int], str]]] = defaultdict(list)
    unmatched: dict[str, BadSample] = {}
    found = {label: _best_match(label, finder, other_names) for label in labels}
    served = {
        folder_of(best[1].images[0])
        for best in found.values()
        if best and best[1].distance <= _MATCHING_FOLDER
    }
    for label, best in found.items():
        if best is None:
            unmatched[label] = BadSample(NO_IMAGE)
            continue
        attempt, (distance, images) = best
        if distance > _MATCHING_FOLDER and folder_of(images[0]) in served:
            unmatched[label] = BadSample(NO_IMAGE, f"{images[0]} has its labels elsewhere")
        elif len(images) > 1:
            unmatched[label] = BadSample(SEVERAL_IMAGES, " or ".join(images[:2]))
        else:
            # A file beside the image may be a caption, so a folder of labels comes first.
            place = {_MATCHING_FOLDER: 0, _SAME_FOLDER: 1}.get(distance, distance)
            claims[images[0]].append(((attempt, place), label))
    label_of = {}
    for image, ranked in sorted(claims.items()):
        (best_rank, label), *others = sorted(ranked)
        if others and others[0][0] == best_rank:
            unmatched[label] = BadSample(SEVERAL_LABELS, f"{image} also has {others[0][1]}")
        else:
            label_of[image] = label
    return Pairs(label_of, unmatched)


def _best_match(
    label: str, finder: ImageFinder, other_names: Callable[[str], Iterable[str]]
) -> tuple[int, Match] | None:
    """Return which name matched, and its match. Later names are computed only if needed."""

    def names() -> Iterator[str]:
        yield stem_of(label)
        yield from other_names(label)

    fallback = None
    for attempt, name in enumerate(names()):
        match = finder.match(name, folder_of(label))
        if match is None:
            continue
        if len(match.images) > 1 and match.distance <= _MATCHING_FOLDER:  # As with A.jpg and a.jpg.
            exact = [image for image in match.images if name in (stem_of(image), base_of(image))]
            match = match._replace(images=exact or match.images)
        if match.distance <= _MATCHING_FOLDER and len(match.images) == 1:
            return attempt, match
        if fallback is None or (len(fallback[1].images) > 1 and len(match.images) == 1):
            fallback = attempt, match
    return fallback


class Splits(NamedTuple):
    images: dict[str, list[str]]  # By split: 'train', 'val' or 'test'.
    missing: dict[str, list[str]]  # By split, the lines of its list that name no image.
    unassigned: list[str]
    from_lists: bool

    def log(self, split: str, issues: IssueLog) -> None:
        for line in self.missing.get(split, ()):
            issues.add(LISTED_BUT_MISSING, line)
        for image in self.unassigned if split == "train" else ():
            issues.add(IN_NO_SPLIT, image)


def split_lists(tree: Tree, voc_task: str = "main") -> dict[str, str]:
    """Return each file that lists a split's images, with that split. It may be 'trainval'.

    Pascal VOC has lists for each of its tasks. Those of ``voc_task`` are taken if there are any.
    """
    lists = {}
    for file in tree.ending_in(".txt"):
        match = _LIST_NAME.fullmatch(fold_name(base_of(file)))
        if match and fold_name(stem_of(file)) not in tree.images_by_name:
            lists[file] = split_of(match[1]) or "trainval"
    of_task = {
        file: split for file, split in lists.items() if f"imagesets/{voc_task}/" in file.lower()
    }
    return of_task or {
        file: split
        for file, split in lists.items()
        if not re.search(r"imagesets/(layout|action|segmentation)/", file.lower())
    }


def read_list(root: Path, file: str, find: Callable[[str], str]) -> tuple[list[str], list[str]]:
    """Return the images that a list names, and its lines that name none.

    A line may go on after the image's name, with a label or a mask.
    """
    try:
        lines = read_text(root / file).splitlines()
    except BadSample as error:
        raise BadSample(error.issue, f"{file}, {error.detail}") from error
    images, missing = [], []
    for line in filter(None, map(str.strip, lines)):
        first_word = re.split(r"[\s,;]", line)[0]
        # In "a.jpg masks/a.png", the whole line would be found by its ending.
        has_more = "." in base_of(first_word) and "/" in line[len(first_word) :]
        for name in dict.fromkeys([first_word, line] if has_more else [line, first_word]):
            try:
                images.append(find(name))
                break
            except BadSample:
                continue
        else:
            missing.append(f"{line:.200} in {file}")
    return list(dict.fromkeys(images)), missing


def assign_splits(
    tree: Tree,
    split_by_image: Mapping[str, str | None],
    finder: ImageFinder,
    lists: Mapping[str, str],
    basic: bool = False,
) -> Splits:
    """Sort labelled images into splits: by the ``lists`` if there are any, else as given.

    With ``basic``, an image is never added to a split that neither its list nor its folder names.
    """
    splits: dict[str, list[str]] = defaultdict(list)
    missing: dict[str, list[str]] = defaultdict(list)
    for file, split in lists.items():
        images, not_found = read_list(tree.root, file, partial(finder.find, folder=folder_of(file)))
        splits[split] += [image for image in images if image in split_by_image]
        missing[split] += not_found
        missing[split] += [f"labels for {i}, in {file}" for i in images if i not in split_by_image]
    if "train" not in splits and "trainval" in splits:
        splits["train"] = _without(splits["trainval"], splits.get("val", ()))
        missing["train"] = missing["trainval"]
    splits.pop("trainval", None)
    # A list that names no labelled image, such as one for an unlabelled test set, is no split.
    listed = {split: list(dict.fromkeys(images)) for split, images in splits.items() if images}
    rest = _without(split_by_image, *listed.values())
    result, unassigned = dict(listed), []
    named = {split_by_image[image] for image in rest} - {None}
    # Without val/ or test/ beside it, train/ may well hold a class of vehicles.
    has_train = "train" in splits or ("train" in named and (basic or len(named) > 1))
    # Lists rule only their own part of the tree. The rest may be another export, merged in.
    scope = common_folder([*lists, *(image for images in listed.values() for image in images)])
    prefix = f"{scope.as_posix()}/" if listed and scope.parts and not basic else ""
    for image in rest:
        if not image.startswith(prefix):
            result.setdefault(split_by_image[image] or "train", []).append(image)
            continue
        split_of_image = split_by_image[image] or (None if has_train else "train")
        if split_of_image in (None, OTHER_SPLIT) or split_of_image in splits:
            unassigned.append(image)
        else:
            result.setdefault(str(split_of_image), []).append(image)
    if "train" in splits:  # Even an empty one, so that its missing files are reported.
        result.setdefault("train", [])
    return Splits(result, dict(missing), unassigned, bool(listed))


def _without(images: Iterable[str], *others: Sequence[str]) -> list[str]:
    excluded = {image for other in others for image in other}
    return [image for image in images if image not in excluded]
