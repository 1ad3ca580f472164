"""Keeps the checked samples of a large COCO file, so that the next run need not read it again."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..data import formats
from ..data.source import DatasetSource
from ..data.validation_cache import cache_file, file_stamp
from ..fileio import atomic_write

MIN_FILE_BYTES = 1_000_000  # A smaller file is read in a tenth of a second.


class CachedSamples(NamedTuple):
    """What a dataset holds once it has read its labels.

    Attributes:
        data_bytes: The samples, as mmengine serialises them.
        data_address: Where each ends in ``data_bytes``.
        attributes: The dataset's other attributes, as plain data.
        stamps: The ``file_stamp`` of each image that was checked, by its path.
    """

    data_bytes: np.ndarray
    data_address: np.ndarray
    attributes: dict[str, Any]
    stamps: dict[str, list[int]]


class SampleCache:
    """The cache of one dataset. It holds while its labels, its images and our reader are unchanged.

    Args:
        source: The dataset.
        settings: Anything else that decides which samples it has.
    """

    def __init__(self, source: DatasetSource, settings: object) -> None:
        self._file = cache_file("samples", Path.cwd(), asdict(source), settings)
        code = [
            *Path(formats.__file__).parents[1].rglob("*.py"),
            Path(__file__).with_name("dataset.py"),
        ]
        files = filter(None, [source.labels, source.image_list, *sorted(code)])
        self._version = [file_stamp(file) for file in files]

    @staticmethod
    def is_worthwhile(source: DatasetSource) -> bool:
        """With ``skip_bad``, a file that was left out may have been mended since."""
        if source.label_format != "coco" or source.skip_bad:
            return False
        stamp = file_stamp(source.labels)
        return stamp is not None and stamp[0] >= MIN_FILE_BYTES

    def load(self) -> CachedSamples | None:
        """Return the samples, or None if there are none or any file has changed."""
        with suppress(OSError, ValueError, LookupError), self._file.open("rb") as file:
            header = json.loads(file.readline())
            if header["version"] != self._version:
                return None
            if any(file_stamp(path) != stamp for path, stamp in header["stamps"].items()):
                return None
            address = np.array(header["address"], np.int64)
            # Mapped and not read, so that all processes of a machine share one copy.
            data = np.memmap(file, np.uint8, "r", file.tell(), (int(address[-1]),))
            return CachedSamples(data, address, header["attributes"], header["stamps"])
        return None

    def save(self, samples: CachedSamples) -> None:
        header = dict(
            version=self._version,
            stamps=samples.stamps,
            address=samples.data_address.tolist(),
            attributes=samples.attributes,
        )
        with suppress(OSError):  # With a read-only or full disk, the labels are just read again.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._file) as file:
                file.write(json.dumps(header).encode() + b"\n")
                file.write(samples.data_bytes.data)
