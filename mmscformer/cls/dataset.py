"""Class folders, with no list files."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

from mmpretrain.datasets import BaseDataset
from mmpretrain.registry import DATASETS
from PIL import Image

from ..data.class_folders import folder_names, labelled_pictures
from ..data.classes import checked_classes
from ..data.findings import Faulty, Findings, raise_errors
from ..data.holdout import Holdout, in_part
from ..data.pictures import WHITE_16_BIT, checked_header, read_picture
from ..data.progress import with_progress
from ..data.remembered import checked_once
from ..data.survey import Survey
from ..data.transforms import with_our_loader
from .inference import draw_classes


@DATASETS.register_module()
class CheckedClassFolders(BaseDataset):
    """Reads ``data_root/data_prefix/<class>/<picture>``.

    Args:
        metainfo: Its ``classes`` are the folders' names in label order. By default, this folder's.
        skip_bad: Decode every picture first, and leave out the faulty ones. Without it, a
            faulty picture stops the run when its turn comes; ``check-data`` finds them all.
        ignore_exif: Leave the pixels as they are stored.
        white: The value in a 16-bit picture that becomes 255.
        holdout: As for the other data sets; each class is split apart.
        kwargs: As for mmpretrain's ``BaseDataset``.
    """

    def __init__(
        self,
        data_root: str = "",
        data_prefix: str = "",
        metainfo: Mapping[str, Any] | None = None,
        pipeline: Sequence[Any] = (),
        skip_bad: bool = False,
        ignore_exif: bool = False,
        white: int = WHITE_16_BIT,
        holdout: Holdout | None = None,
        **kwargs: Any,
    ) -> None:
        self.folder = Path(data_root, data_prefix)
        self.skip_bad, self.reading = skip_bad, (ignore_exif, white)
        self.holdout = holdout
        given = dict(metainfo or {})
        classes = checked_classes(given["classes"]) if "classes" in given else None
        super().__init__(
            ann_file="",
            data_root=data_root,
            data_prefix=data_prefix,
            metainfo={**given, "classes": classes or folder_names(self.folder)},
            pipeline=with_our_loader(pipeline, *self.reading),
            **kwargs,
        )

    def _read(self, decode: bool) -> tuple[list[tuple[str, int]], Findings]:
        findings = Findings(self.folder, self.skip_bad)
        samples = labelled_pictures(self.folder, self.CLASSES, findings)
        if decode:
            samples = [
                sample
                for sample in with_progress(samples, f"Checking {self.folder}")
                if self._is_sound(sample[0], findings)
            ]
        if self.holdout:
            paths, labels = [path for path, _ in samples], [label for _, label in samples]
            names = [Path(path).relative_to(self.folder).as_posix() for path in paths]
            samples = list(compress(samples, in_part(names, self.holdout, paths, labels)))
        return samples, findings

    def _is_sound(self, path: str, findings: Findings) -> bool:
        try:
            checked_header(path, path, True, self.reading[1], findings)
        except Faulty as error:
            findings.file(error, path)
            return False
        return True

    def load_data_list(self) -> list[dict[str, Any]]:
        with checked_once(self.folder):
            samples, findings = self._read(decode=self.skip_bad)
        listing = ascii([(path.rpartition(os.sep)[2], label) for path, label in samples])
        self.files_digest = hashlib.sha256(listing.encode()).hexdigest()
        raise_errors(findings)
        findings.log_notes()
        return [{"img_path": path, "gt_label": label} for path, label in samples]

    def survey(self) -> Survey:
        samples, findings = self._read(decode=True)
        counts = Counter(label for _, label in samples)

        def draw(index: int) -> Image.Image:
            path, label = samples[index]
            return draw_classes(read_picture(path, *self.reading), self.CLASSES, {label: None})

        per_class = [counts[label] for label in range(len(self.CLASSES))]
        paths = [path for path, _ in samples]
        return Survey(findings, paths, self.CLASSES, {"pictures": per_class}, draw)
