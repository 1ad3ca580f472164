"""Reads a YOLO export's data file: its class names, and the images of its splits."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from ..layout import base_of, fold_name, folder_of, read_text, split_of
from ..pairing import ImageFinder, read_list
from ..tree import Tree, find_images
from ..validation import BadSample, IssueLog
from . import export_issues

YAML_SUFFIXES = (".yaml", ".yml")
_MAX_YAML_BYTES = 2**21
_MAX_YAML_ALIASES = 100
_SPLIT_KEYS = {"train": ("train",), "val": ("val", "valid", "validation"), "test": ("test",)}
_DATA_KEY = re.compile(rb"(?im)^(\xef\xbb\xbf)?[\"']?(names|train)[\"']?\s*:")
_SEARCHED_PARENTS = 3


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a data file with all values as strings, so that a class called `no` is not False."""
    try:
        if path.stat().st_size > _MAX_YAML_BYTES:
            raise ValueError(f"it is over {_MAX_YAML_BYTES:,} bytes")
        text = read_text(path)
        if len(re.findall(r"[\s,\[{]\*\w", text)) > _MAX_YAML_ALIASES:
            raise ValueError(f"it has over {_MAX_YAML_ALIASES} aliases")
        contents = yaml.load(text, yaml.BaseLoader)
    except BadSample as error:
        raise BadSample(error.issue, f"{path.name}, {error.detail}") from error
    except (yaml.YAMLError, OSError, ValueError, RecursionError) as error:
        detail = f"{path.name}: {' '.join(str(error).split()):.300}"
        raise BadSample(export_issues.BAD_YAML, detail) from error
    if not isinstance(contents, dict) or not {"train", "names"} & set(map(fold_name, contents)):
        raise BadSample(export_issues.BAD_YAML, path.name)
    return {fold_name(key): value for key, value in contents.items()}


def data_files(tree: Tree) -> list[str]:
    """Return the topmost YAML files that are meant as YOLO data files, even if they are broken."""

    def is_data_file(name: str) -> bool:
        with (tree.root / name).open("rb") as file:
            start = file.read(_MAX_YAML_BYTES)
        return Path(name).stem.lower() in ("data", "dataset") or bool(_DATA_KEY.search(start))

    found = list(filter(is_data_file, tree.ending_in(*YAML_SUFFIXES)))
    min_depth = min((name.count("/") for name in found), default=0)
    return [name for name in found if name.count("/") == min_depth]


class DataFile:
    """A data.yaml. Image paths are relative to the tree's root, or absolute if they lie outside."""

    def __init__(self, tree: Tree, file: str, finder: ImageFinder, issues: IssueLog) -> None:
        self.tree, self.file, self.finder, self.issues = tree, file, finder, issues
        self.folder = (tree.root / file).parent
        self.settings = read_yaml(tree.root / file)

    def names(self) -> dict[int, str]:
        listed = self.settings.get("names") or []
        try:
            numbered = listed.items() if isinstance(listed, dict) else enumerate(listed)
            names = {int(number): name for number, name in numbered}
            if isinstance(listed, str) or not all(isinstance(n, str) for n in names.values()):
                raise ValueError
        except (TypeError, ValueError):
            raise BadSample(export_issues.BAD_YAML, "`names` is not a list of names") from None
        if names and self.settings.get("nc", str(len(names))) != str(len(names)):
            self.issues.add(export_issues.WRONG_COUNT, f"{len(names)} names")
        return dict(sorted(names.items()))

    def splits(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Return each split's images, and the lines of its lists that name no image."""
        splits: dict[str, list[str]] = {}
        missing: dict[str, list[str]] = {}
        for split, keys in _SPLIT_KEYS.items():
            entries: object = next(filter(None, map(self.settings.get, keys)), [])
            for entry in entries if isinstance(entries, list) else [entries]:
                if not isinstance(entry, str):
                    raise BadSample(export_issues.BAD_YAML, f"`{split}` is not a path")
                if entry.lower() in ("null", "none", "~"):
                    continue
                path = self._locate(entry.strip().replace("\\", "/"), split)
                if path is None:
                    if split == "test":  # Roboflow lists a test split even if there is none.
                        continue
                    raise BadSample(export_issues.PATH_MISSING, f"{split}: {entry}")
                if path.is_file():
                    images, not_found = self._images_in_list(path)
                    missing.setdefault(split, []).extend(not_found)
                else:
                    images = self._images_in_folder(path)
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *images]))
        return splits, missing

    def _locate(self, entry: str, split: str) -> Path | None:
        """Return what an entry means. A path that exists as written wins over one nearby."""
        root = self.settings.get("path") or ""
        if not isinstance(root, str):
            raise BadSample(export_issues.BAD_YAML, "`path` is not a path")
        root = root.replace("\\", "/")
        nearby = self._nearby(entry, root, split)
        declared = self._as_written(entry, root)
        # Roboflow writes ../train for a folder that lies beside the file.
        if declared and not (nearby and "roboflow" in self.settings):
            if nearby and not declared.is_relative_to(self.folder):
                self.issues.add(export_issues.PATH_ELSEWHERE, f"{split}: {declared}, not {nearby}")
            return declared
        if nearby and nearby != declared:
            example = f"{split}: {entry} is {self._relative_name(nearby)}"
            self.issues.add(export_issues.PATH_MOVED, example)
        return nearby

    def _as_written(self, entry: str, root: str) -> Path | None:
        path = _existing(self.folder / root / entry)
        if path or os.path.normpath(root) in (".", ".."):
            return path
        # Ultralytics reads `path` from its datasets folder, or from where it is run.
        parents = [self.folder, *self.folder.parents[:_SEARCHED_PARENTS]]
        bases = [base for parent in parents for base in (parent / "datasets", parent)]
        found = list(dict.fromkeys(filter(None, (_existing(b / root / entry) for b in bases))))
        if len(found) > 1:
            raise BadSample(export_issues.PATH_AMBIGUOUS, f"{found[0]} or {found[1]}")
        return found[0] if found else None

    def _nearby(self, entry: str, root: str, split: str) -> Path | None:
        """Return the longest ending of a stale path that exists beside the data file."""
        parts = [part for part in entry.split("/") if part not in ("", ".", "..")]
        for start in range(max(1, len(parts))):
            if split_of("/".join(parts[:start])) and not split_of("/".join(parts[start:])):
                break  # The rest no longer names the split.
            for alias in ("", *_SPLIT_KEYS[split]):  # val, valid and validation are all the same.
                ending = [
                    alias if alias and split_of(part) == part[:3] == "val" else part
                    for part in parts[start:]
                ]
                for base in (self.folder, self.folder / base_of(root.rstrip("/."))):
                    if _existing(base.joinpath(*ending)):
                        return base.joinpath(*ending)
        return None

    def _relative_name(self, path: Path) -> str:
        is_inside = path.is_relative_to(self.tree.root)
        return (path.relative_to(self.tree.root) if is_inside else path).as_posix()

    def _images_in_folder(self, folder: Path) -> list[str]:
        folder = folder / "images" if (folder / "images").is_dir() else folder
        if not folder.is_relative_to(self.tree.root):
            return [path.as_posix() for path in find_images(folder)]
        prefix = f"{self._relative_name(folder)}/".removeprefix("./")
        return [name for name in self.tree.images if name.startswith(prefix)]

    def _images_in_list(self, file: Path) -> tuple[list[str], list[str]]:
        name = self._relative_name(file)

        def find(line: str) -> str:
            path = os.path.normpath(file.parent / line.replace("\\", "/"))
            if os.path.isfile(path):  # noqa: PTH113  # Unlike Path's, it takes any name.
                return self._relative_name(Path(path))
            return self.finder.find(line, folder_of(name))

        return read_list(self.tree.root, name, find)


def _existing(path: Path) -> Path | None:
    normal = os.path.normpath(path)
    return Path(normal) if os.path.exists(normal) else None  # noqa: PTH110
