"""The record of which images a model has trained on, which travels with its weights."""

import base64
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

HASH_BYTES = 16


@dataclass(frozen=True)
class TrainedOn:
    """Fingerprints of training images, from which no image can be restored.

    It is false if it is empty. ``data.fingerprints`` makes it, and looks images up in it.

    Attributes:
        files: A number for each file's contents, and for the name that Roboflow's copies share.
        hashes: A perceptual hash of each image, which survives resizing and compression.
        validation: Identifies the set of images that the latest run validated on.
    """

    files: frozenset[int] = frozenset()
    hashes: tuple[bytes, ...] = ()
    validation: str | None = None

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any]) -> "TrainedOn":
        """Read a checkpoint's ``meta`` or a graph's metadata. What is malformed is left out."""
        numbers = meta.get("trained_on")
        files = [n for n in numbers if type(n) is int] if isinstance(numbers, list) else []
        packed = b""
        with suppress(TypeError, ValueError):
            packed = base64.b64decode(meta.get("trained_on_hashes", ""))
        ends = range(HASH_BYTES, len(packed) + 1, HASH_BYTES)
        hashes = tuple(packed[end - HASH_BYTES : end] for end in ends)
        return cls(frozenset(files), hashes, meta.get("validated_on"))

    def to_meta(self) -> dict[str, Any]:
        """Return the keys that ``from_meta`` reads. Their values can be written as JSON."""
        return {
            "trained_on": sorted(self.files),
            "trained_on_hashes": base64.b64encode(b"".join(self.hashes)).decode(),
            "validated_on": self.validation,
        }

    def __or__(self, later: "TrainedOn") -> "TrainedOn":
        """Return the images of both, with the later one's validation set."""
        hashes = Counter(self.hashes) | Counter(later.hashes)
        return TrainedOn(
            self.files | later.files, tuple(sorted(hashes.elements())), later.validation
        )

    def __bool__(self) -> bool:
        return bool(self.files)
