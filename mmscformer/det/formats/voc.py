"""Pascal VOC: one XML file an image."""

import math
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ...console import with_progress
from ...data.layout import Tree, by_split, folded, folder_of, read_text, stem_and_suffix
from ...data.validation import BadSample, IssueLog
from . import export_issues
from .pairing import ImageFinder, note_unlabelled
from .records import Records

_LIST = re.compile(r"(.*/|)imagesets/(?:main/)?(train|trainval|val|valid|test)\.txt")


def parse(path: Path) -> Element:
    try:
        return ElementTree.fromstring(path.read_bytes().lstrip())
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise BadSample(export_issues.BAD_XML, str(error)) from error


class Voc:
    def __init__(self, tree: Tree, given: Path, issues: IssueLog) -> None:
        self.tree, self.issues = tree, issues
        self.files = tree.ending_in(".xml")
        self._missing: dict[str, list[str]] = {}

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        lists = self._lists()
        if "train" not in lists and "trainval" in lists:
            others = set(lists.get("val", ()))
            lists["train"] = [name for name in lists["trainval"] if name not in others]
        splits = lists if lists.get("train") else by_split(self.files)
        splits = {key: splits[key] for key in ("train", "val", "test") if splits.get(key)}
        placed = {name for names in splits.values() for name in names}
        for name in self.files:
            if name not in placed:
                self.issues.add(export_issues.IN_NO_SPLIT, name)
        return splits

    def _lists(self) -> dict[str, list[str]]:
        """ImageSets names the files of the Annotations folder beside it."""
        by_name: dict[tuple[str, str], str] = {}
        for file in self.files:
            stem = folded(stem_and_suffix(file)[0])
            home, has_folder, name = f"/{stem}".rpartition("/annotations/")
            by_name[(f"{home}/"[1:], name) if has_folder else ("", stem.rpartition("/")[2])] = file
        lists: dict[str, list[str]] = {}
        for text_file in self.tree.ending_in(".txt"):
            if match := _LIST.fullmatch(folded(text_file)):
                split = match[2].replace("valid", "val")
                try:
                    lines = read_text(self.tree.root / text_file).splitlines()
                except BadSample as error:
                    raise BadSample(error.fault, f"{text_file}, {error.detail}") from error
                for line in dict.fromkeys(filter(None, map(str.strip, lines))):
                    name = folded(line.replace("\\", "/"))
                    spellings = (name, stem_and_suffix(name)[0], Path(name).stem)
                    keys = [(home, each) for home in (match[1], "") for each in spellings]
                    if found := next(filter(None, map(by_name.get, keys)), None):
                        lists.setdefault(split, []).append(found)
                    else:
                        self._missing.setdefault(split, []).append(f"{line} in {text_file}")
        return lists

    def read(self, split: str, classes: Sequence[str] | None, ignore_exif: bool) -> Records:
        records, finder = Records(self.issues), ImageFinder(self.tree)
        files = self.splits[split]
        for example in self._missing.get(split, ()):
            self.issues.add(export_issues.LISTED_BUT_MISSING, example)
        for file in with_progress(files, "Reading labels"):
            try:
                root = parse(self.tree.root / file)
                if root.tag != "annotation":
                    is_cvat = root.tag == "annotations"
                    raise BadSample(
                        export_issues.CVAT_XML if is_cvat else export_issues.BAD_XML,
                        f"<{root.tag}>",
                    )
                image = finder.find(file, root.findtext("filename"))
            except BadSample as error:
                self.issues.file(error, file)
                continue
            records.add_image(image, (root.findtext("size/width"), root.findtext("size/height")))
            is_from_1 = bool(re.match(r"The VOC\d{4} ", root.findtext("source/database") or ""))
            self.issues.add(export_issues.FROM_1 if is_from_1 else export_issues.FROM_0)
            for number, element in enumerate(root.findall("object"), 1):
                try:
                    self._add(records, f"{file} object {number}", element, is_from_1)
                except BadSample as error:
                    records.spoil_image(error, f"{file} object {number}")
        used = (record["file_name"] for record in records.images)
        note_unlabelled(self.tree, used, self.files, self.issues)
        return records

    def _add(self, records: Records, where: str, element: Element, is_from_1: bool) -> None:
        if not (name := (element.findtext("name") or "").strip()):
            raise BadSample(export_issues.BAD_OBJECT, "no name")
        x1, y1, x2, y2 = (_number(element, f"bndbox/{k}") for k in ("xmin", "ymin", "xmax", "ymax"))
        x1, y1 = x1 - is_from_1, y1 - is_from_1
        if x1 == x2 or y1 == y2:
            return self.issues.add(export_issues.NO_EXTENT, where)
        if is_difficult := (element.findtext("difficult") or "").strip().lower() in ("1", "true"):
            self.issues.add(export_issues.DIFFICULT, where)
        corners = range(1, len(element.findall("polygon/*")) // 2 + 1)  # As Roboflow writes them.
        try:
            ring = [_number(element, f"polygon/{axis}{i}") for i in corners for axis in "xy"]
        except BadSample:
            ring = []
        box, mask = [x1, y1, x2 - x1, y2 - y1], [ring] if ring else None
        return records.add_object(where, name, bbox=box, segmentation=mask, iscrowd=is_difficult)


def _number(element: Element, path: str) -> float:
    text = element.findtext(path)
    try:
        if math.isfinite(value := float(text or "")):
            return value
    except ValueError:
        pass
    raise BadSample(
        export_issues.BAD_OBJECT, f"{folder_of(path)}'s {Path(path).name} is {text!r:.30}"
    )
