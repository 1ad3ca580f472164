"""Reads SYSU-MM01 and LLCM as they are published."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..data.pictures import find_pictures
from ..errors import DataError, some_of


class Shot(NamedTuple):
    """One picture of a person. ``camera`` is 0 where a list does not give it."""

    path: str
    identity: int
    camera: int
    infrared: bool


class Layout:
    """A data set's folder. Every fault is reported with the layout that was expected."""

    title: str
    tree: str
    marker: str  # A folder that only the right root holds.

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root).expanduser()

    def training(self) -> list[Shot]:
        raise NotImplementedError

    def testing(self) -> list[Shot]:
        raise NotImplementedError

    def _fault(self, problem: str) -> DataError:
        nested = sorted(self.root.glob(f"*/{self.marker}"))
        remedy = (
            f"Try --data-root {nested[0].parent}" if nested else "--data-root gives its folder."
        )
        return DataError(
            f"{problem}\n{self.title}, which its authors give out on request, is laid out as:\n"
            f"  {self.root}/\n{self.tree}\n{remedy}"
        )

    def _text(self, name: str) -> str:
        path = self.root / name
        if not path.is_file():
            raise self._fault(f"There is no file {path}.")
        data = path.read_bytes()
        is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        return data.decode("utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")

    def _identities(self, name: str) -> set[int]:
        words = re.findall(r"[^\s,]+", self._text(name))
        bad = [repr(word[:20]) for word in words if not word.isdecimal()]
        if bad or not words:
            raise self._fault(
                f"{self.root / name} must hold numbers between commas, not {some_of(bad)}."
            )
        return set(map(int, words))

    def _in_folders(self, cameras: Mapping[str, bool], identities: Iterable[int]) -> list[Shot]:
        """``cameras`` says of each camera's folder whether it is infrared."""
        if missing := [name for name in cameras if not (self.root / name).is_dir()]:
            raise self._fault(f"{self.root} lacks {some_of(missing, 6)}.")
        shots = [
            Shot(str(path), identity, int(name[-1]), infrared)
            for identity in sorted(identities)
            for name, infrared in cameras.items()
            for path in find_pictures(self.root / name / f"{identity:04d}")
        ]
        if absent := sorted(set(identities) - {shot.identity for shot in shots}):
            names = some_of(f"{identity:04d}" for identity in absent)
            raise self._fault(f"No camera has a folder with pictures of the listed people {names}.")
        return shots


class SysuLayout(Layout):
    title, marker = "SYSU-MM01", "exp"
    tree = "    cam1 ... cam6/<4-digit id>/*.jpg\n    exp/train_id.txt, val_id.txt, test_id.txt"
    _CAMERAS = {f"cam{number}": number in (3, 6) for number in range(1, 7)}

    def training(self) -> list[Shot]:
        identities = self._identities("exp/train_id.txt") | self._identities("exp/val_id.txt")
        if shared := sorted(identities & self._identities("exp/test_id.txt")):
            raise self._fault(f"exp/ lists {some_of(map(str, shared))} to train and to test.")
        return self._in_folders(self._CAMERAS, identities)

    def testing(self) -> list[Shot]:
        return self._in_folders(self._CAMERAS, self._identities("exp/test_id.txt"))


class LlcmLayout(Layout):
    title, marker = "LLCM", "idx"
    tree = (
        "    idx/train_vis.txt, train_nir.txt (a path, a space and a label on each line)\n"
        "    idx/test_id.txt\n"
        "    test_vis/cam1 ... cam9/<4-digit id>/*.jpg\n"
        "    test_nir/cam1, cam2, cam4 ... cam9/<4-digit id>/*.jpg"
    )
    _CAMERAS = {f"test_vis/cam{number}": False for number in range(1, 10)} | {
        f"test_nir/cam{number}": True for number in range(1, 10) if number != 3
    }

    def training(self) -> list[Shot]:
        return [*self._listed("idx/train_vis.txt", False), *self._listed("idx/train_nir.txt", True)]

    def _listed(self, name: str, infrared: bool) -> Iterator[Shot]:
        for number, line in enumerate(self._text(name).splitlines(), 1):
            if not line.strip():
                continue
            place = f"{self.root / name}, line {number}"
            if not (match := re.fullmatch(r"\s*(.*\S)\s+(\d+)\s*", line)):
                raise self._fault(f"{place}: expected a path and a label, not {line[:80]!r}.")
            if not (path := self.root / match[1].replace("\\", "/")).is_file():
                raise self._fault(f"{place}: there is no file {path}.")
            yield Shot(str(path), int(match[2]), 0, infrared)

    def testing(self) -> list[Shot]:
        return self._in_folders(self._CAMERAS, self._identities("idx/test_id.txt"))
