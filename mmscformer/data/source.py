"""Describes a dataset: where its files are, which of them it has, and how to read them."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from .splits import Holdout
from .validation_cache import ValidationCache, validation_cache

# The two kinds of labels that are not objects. ``formats.registry`` lists all the others.
MASKS = "masks"
CLASSES = "classes"

# A dataset's config keys that hold paths, which start from its ``data_root``.
PATH_KEYS = ("ann_file", "data_prefix", "image_list")
# With those, these keys say which images and labels a dataset has. All others say how to read them.
LOCATING_KEYS = (*PATH_KEYS, "label_format", "split", "columns", "exclude", "holdout", "indices")
# The options that are a flag of ``init``, an argument of the datasets, and a field here.
SWITCHES = ("boxes_from_masks", "crowd_as_objects", "ignore_exif", "skip_other_classes", "skip_bad")


@dataclass(frozen=True)
class DatasetSource:
    """One split of a dataset of any task. docs/data.md explains the options.

    Attributes:
        labels: A COCO file, another format's export, a folder of masks, or one of class folders.
        images: The images' folder, for COCO and for masks. Other formats find their images.
        label_format: 'coco', 'yolo' and so on, 'masks' or 'classes'.
        split: The split to read, where the labels cover several.
        image_list: For COCO, a text file that names the images to use.
        columns: The titles of a table's columns, by what they hold.
        exclude: Images, or folders with a final slash, to leave out.
        holdout: Which part of the images to take, where training and validation share files.
        classes: The class names in label order, if they are known.
        masks: Whether objects need their masks.
        white: The value in a 16-bit image that becomes 255, once it has been chosen.
    """

    labels: str
    images: str | None = None
    _: KW_ONLY
    label_format: str = "coco"
    split: str | None = None
    image_list: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    holdout: Holdout | None = None
    classes: Sequence[str] | None = None
    masks: bool = True
    boxes_from_masks: bool = False
    crowd_as_objects: bool = False
    ignore_exif: bool = False
    skip_other_classes: bool = False
    skip_bad: bool = False
    white: int | None = None

    @property
    def paths(self) -> list[Path]:
        """The files and folders that the source names."""
        return [Path(path) for path in (self.labels, self.images, self.image_list) if path]

    def cached_checks(self) -> AbstractContextManager[ValidationCache]:
        """Return a context in which files that have passed their checks are not read again."""
        split = self.split and f"{self.labels}/{self.split}"
        return validation_cache(self.labels, self.images, split)

    def location(self, root: Path | None = None) -> dict[str, Any]:
        """Return this source's ``LOCATING_KEYS`` for a config, with paths relative to ``root``."""
        config: dict[str, Any]
        if self.label_format == "coco":
            config = dict(ann_file=self.labels, data_prefix=dict(img=self.images))
        elif self.label_format == MASKS:
            config = dict(data_prefix=dict(img_path=self.images, seg_map_path=self.labels))
        elif self.label_format == CLASSES:
            config = dict(data_prefix=self.labels)
        else:
            config = dict(ann_file=self.labels, label_format=self.label_format)
        selection = dict(
            split=self.split,
            image_list=self.image_list,
            columns=dict(self.columns),
            exclude=list(self.exclude),
            holdout=self.holdout,
        )
        config |= {key: value for key, value in selection.items() if value}
        if root is not None:
            for node, key in path_entries(config):
                node[key] = Path(node[key]).relative_to(root).as_posix()
        return config

    def reading_options(self) -> dict[str, Any]:
        """Return the reading options that differ from their defaults, for a config."""
        options = {name: getattr(self, name) for name in (*SWITCHES, "white")}
        return {name: value for name, value in options.items() if value}


def path_entries(dataset: Any) -> Iterator[tuple[MutableMapping[str, Any], str]]:
    """Yield the dict and the key of each path in a dataset's config, ours or a toolbox's."""
    for key in PATH_KEYS:
        value = dataset.get(key)
        if isinstance(value, Mapping):
            entries = [(dataset[key], inner) for inner in value]
        else:
            entries = [(dataset, key)]
        for node, name in entries:
            if node.get(name) and isinstance(node[name], str):
                yield node, name
