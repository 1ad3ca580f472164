"""Finds a YOLO export's classes, and each split's pictures."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ...data.findings import Faulty, Findings
from ...data.layout import (
    Tree,
    base_of,
    by_split,
    folded,
    folder_of,
    read_text,
    split_of,
    stem_and_suffix,
)
from ...data.pictures import find_pictures
from . import export_faults as faults

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_FILES = ("classes.txt", "labels.txt", "classes.names", "obj.names", "_darknet.labels")
_LISTS = ("train.txt", "val.txt", "valid.txt", "validation.txt", "test.txt")
_KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_PICTURE_FOLDER = re.compile(r"(?<![^/])(images|jpegimages)(?![^/])(?!.*/(images|jpegimages)/)")


def is_label_file(name: str) -> bool:
    base = folded(base_of(name))
    return base not in (*_NAME_FILES, *_LISTS) and not base.startswith(("readme", "license"))


def label_names(picture: str) -> tuple[str, str]:
    """Folded: in the labels folder that mirrors its own, or else beside it."""
    beside = f"{folded(stem_and_suffix(picture)[0])}.txt"
    return _PICTURE_FOLDER.sub("labels", beside), beside


def read_yaml(path: Path) -> dict[str, Any]:
    """With every value as text, or a class called `no` would become False."""
    try:
        contents = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise Faulty(
            faults.BAD_YAML, f"{path.name}: {' '.join(str(error).split()):.300}"
        ) from error
    if not isinstance(contents, dict) or not {"train", "names"} & set(map(folded, contents)):
        raise Faulty(faults.BAD_YAML, path.name)
    return {folded(key): value for key, value in contents.items()}


def data_files(tree: Tree) -> list[str]:
    """The YAML files nearest to the top that are YOLO's, or are named so."""
    found = []
    for name in tree.ending_in(*YAML_SUFFIXES):
        try:
            read_yaml(tree.root / name)
        except Faulty:
            if Path(name).stem.lower() not in ("data", "dataset"):
                continue
        found.append(name)
    least = min((name.count("/") for name in found), default=0)
    return [name for name in found if name.count("/") == least]


class YoloLayout:
    """Pictures are named from the tree's root, or in full if they lie outside it."""

    def __init__(self, tree: Tree, given: Path, findings: Findings) -> None:
        self.tree, self.findings = tree, findings
        files = [given.name] if given.is_file() else data_files(tree)
        if len(files) > 1:
            raise Faulty(faults.BAD_YAML, f"give one of {' and '.join(files)} as --data")
        self.home = (tree.root / files[0]).parent if files else tree.root
        self.settings = read_yaml(tree.root / files[0]) if files else {}
        self.missing: dict[str, list[str]] = {}

    @cached_property
    def names(self) -> dict[int, str]:
        listed = self.settings.get("names") or self._names_from_a_file()
        try:
            numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
            names = dict(sorted((int(number), name) for number, name in numbered))
            if isinstance(listed, str) or not all(isinstance(n, str) for n in names.values()):
                raise ValueError
        except (TypeError, ValueError):
            raise Faulty(faults.BAD_YAML, "`names` is not a list of names") from None
        if names and self.settings.get("nc", str(len(names))) != str(len(names)):
            self.findings.add(faults.WRONG_COUNT, f"{len(names)} names")
        return names

    def _names_from_a_file(self) -> list[str]:
        files = self.tree.ending_in(".txt", ".names", ".labels")
        files = [name for name in files if folded(base_of(name)) in _NAME_FILES]
        lists = {tuple(self._text(self.tree.root / name).rstrip().splitlines()) for name in files}
        if len(lists) > 1:
            raise Faulty(faults.NAMES_DIFFER, " and ".join(files[:5]))
        return list(lists.pop()) if lists else []

    def _text(self, path: Path) -> str:
        try:
            return read_text(path)
        except Faulty as error:
            raise Faulty(error.fault, f"{path.name}, {error.detail}") from error

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        splits = self._declared() if self.settings.get("train") else self._discovered()
        if splits.get("val") and set(splits["val"]) == set(splits.get("train", ())):
            self.findings.add(faults.SAME_SPLITS)
            del splits["val"]
        return {split: pictures for split, pictures in splits.items() if pictures}

    def _declared(self) -> dict[str, list[str]]:
        splits: dict[str, list[str]] = {}
        for split, keys in _KEYS.items():
            entries: object = next(filter(None, map(self.settings.get, keys)), [])
            for entry in entries if isinstance(entries, list) else [entries]:
                if not isinstance(entry, str):
                    raise Faulty(faults.BAD_YAML, f"`{split}` is not a path")
                if entry.lower() in ("null", "none", "~"):
                    continue
                if (path := self._locate(entry, split)) is None:
                    if split == "test":  # Roboflow names one whether or not it is there.
                        continue
                    raise Faulty(faults.PATH_LOST, f"{split}: {entry}")
                found = self._listed(path, split) if path.is_file() else self._inside(path)
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *found]))
        return splits

    def _locate(self, entry: str, split: str) -> Path | None:
        """What lies beside the file comes first: a copy's paths may lead to the original."""
        entry = entry.strip().replace("\\", "/")
        parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
        top = str(self.settings.get("path") or "").replace("\\", "/")
        as_written = [Path(os.path.normpath(self.home / base / entry)) for base in (top, "")]
        nearby = [path for path in as_written if path.is_relative_to(self.home)]
        for start in range(len(parts)):
            if (
                start
                and split_of("/".join(parts[:start]))
                and not split_of("/".join(parts[start:]))
            ):
                break  # What is left would be every split's folder.
            for word in ("", *_KEYS[split]):
                ending = [
                    word if word and split_of(p) == p[:3] == "val" else p for p in parts[start:]
                ]
                nearby += [self.home.joinpath(*ending), self.home.joinpath(base_of(top), *ending)]
        found = next((path for path in [*nearby, *as_written] if os.path.exists(path)), None)  # noqa: PTH110
        if found and found not in as_written:
            self.findings.add(faults.PATH_MOVED, f"{split}: {entry} is {self._name(found)}")
        return found

    def _name(self, path: Path) -> str:
        is_inside = path.is_relative_to(self.tree.root)
        return (path.relative_to(self.tree.root) if is_inside else path).as_posix()

    def _inside(self, folder: Path) -> list[str]:
        folder = folder / "images" if (folder / "images").is_dir() else folder
        if not folder.is_relative_to(self.tree.root):
            return [path.as_posix() for path in find_pictures(folder)]
        prefix = f"{self._name(folder)}/".removeprefix("./")
        return [name for name in self.tree.pictures if name.startswith(prefix)]

    def _listed(self, file: Path, split: str) -> list[str]:
        """Each line's picture: here by the longest ending that fits one, or else where it says."""
        found = []
        for line in filter(None, map(str.strip, self._text(file).splitlines())):
            parts = folded(line.replace("\\", "/")).split("/")
            fitting = self.tree.pictures_by_name.get(parts[-1], [])
            for length in range(2, len(parts) + 1):
                ending = f"/{'/'.join(parts[-length:])}"
                fitting = [n for n in fitting if folded(f"/{n}").endswith(ending)] or fitting
            said = split_of("/".join(parts[-3:-1]))
            if len(fitting) == 1 and (not said or split_of(folder_of(fitting[0])) in (None, said)):
                found += fitting
            elif os.path.isfile(path := Path(os.path.normpath(file.parent / line))):  # noqa: PTH113
                found.append(self._name(path))
            else:
                self.missing.setdefault(split, []).append(f"{line:.200} in {file.name}")
        return found

    def _discovered(self) -> dict[str, list[str]]:
        texts = self.tree.ending_in(".txt")
        lists = {split_of(base_of(n)): n for n in texts if folded(base_of(n)) in _LISTS}
        if "train" in lists:
            return {str(s): self._listed(self.tree.root / n, str(s)) for s, n in lists.items()}
        labelled = {folded(folder_of(name)) for name in filter(is_label_file, texts)}
        splits = by_split(
            picture
            for picture in self.tree.pictures
            if labelled & set(map(folder_of, label_names(picture)))
        )
        for name in splits.pop("", ()):
            self.findings.add(faults.IN_NO_SPLIT, name)
        return splits
