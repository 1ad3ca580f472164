"""A dataset of random crops of unlabelled images, and a sampler that grows the crop size."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine.dataset import InfiniteSampler
from mmengine.logging import MessageHub, print_log
from mmengine.registry import DATA_SAMPLERS, DATASETS, DefaultScope
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from ..console import with_progress
from ..data.bit_depth import WHITE_16_BIT
from ..data.images import read_header, read_image
from ..data.inputs import find_inputs
from ..data.validation import BadSample, IssueLog
from ..engine.config import load_config
from ..engine.datasets import build_dataset, leaf_datasets
from ..errors import ConfigError, DataError

_MIN_CROP_SIZE = 64
_MAX_DOWNSCALE = 6  # An image is shrunk until its short side is at most this many crop sizes.
_CACHE_BYTES = 512 * 2**20  # Per process. Decoding a photo takes longer than training on it.


def list_images(sources: Sequence[str]) -> dict[str, int]:
    """Map each image in these folders, files, globs and configs (.py) to its 16-bit white level.

    A config gives its training images only, so that its validation set stays unseen.
    """
    configs = [source for source in sources if source.endswith(".py")]
    found, empty = find_inputs(source for source in sources if source not in configs)
    if empty:
        raise DataError(f"There are no images at {', '.join(empty)}. Check the path.")
    images = dict.fromkeys(map(str, found), WHITE_16_BIT)
    for config in configs:
        cfg = load_config(config)
        if not cfg.get("train_dataloader"):
            raise ConfigError(f"{config} has no train_dataloader. Give a folder of images.")
        with DefaultScope.overwrite_default_scope(cfg.get("default_scope")):
            for settings in leaf_datasets(cfg.train_dataloader):
                dataset = build_dataset(settings)
                white = settings.get("white", WHITE_16_BIT)
                for index in range(len(dataset)):
                    images[str(Path(dataset.get_data_info(index)["img_path"]).absolute())] = white
    return images


@DATASETS.register_module()
class UnlabelledCrops(Dataset[dict[str, Tensor]]):
    """A random square of each image, as 8-bit RGB, mirrored half of the time.

    Args:
        images: See ``list_images``. Unreadable images are reported and left out.
        crop_size: The side of a crop. By default ``max_crop_size``, or less for tiny images.
        max_crop_size: The upper limit of the default ``crop_size``.
        min_share: The minimum fraction of an image's short side that a crop covers. A crop may
            cover less if it still has ``crop_size`` pixels on a side.
        shares: The relative number of crops from each entry of ``images``. By default every
            image is equally likely.
    """

    def __init__(
        self,
        images: Sequence[str],
        crop_size: int | None = None,
        max_crop_size: int = 128,
        min_share: float = 0.6,
        shares: Sequence[float] | None = None,
    ) -> None:
        if shares is not None and (
            len(shares) != len(images) or not all(0 < share < math.inf for share in shares)
        ):
            raise ConfigError(
                f"--shares takes a positive number for each of the {len(images)} --images, "
                f"not {list(shares)}."
            )
        groups = [list_images([source]) for source in images] if shares else [list_images(images)]
        self.white_levels = {path: white for group in groups for path, white in group.items()}
        issues = IssueLog(", ".join(images), skip_bad=True)
        short_sides = {}
        for path in with_progress(self.white_levels, "Checking images"):
            try:
                short_sides[path] = min(read_header(path).stored_size)
            except BadSample as error:
                issues.add_error(error, path)
        issues.log_notes()
        if not short_sides:
            raise DataError(" ".join(["None of the images can be read.", *issues.notes]))
        self.paths = list(short_sides)
        self._cumulative_shares = shares and _cumulative_shares(self.paths, groups, shares)
        # A resumed run compares this, and warns if the shares have changed.
        self.files_digest = repr(self._cumulative_shares) if shares else ""
        # Twice the median short side, rounded up to a multiple of 32.
        doubled = 32 * math.ceil(np.median(list(short_sides.values())) / 16)
        self.crop_size = crop_size or min(max_crop_size, max(64, doubled))
        self.min_share = min_share
        self.metainfo: dict[str, Any] = {}
        self._cache: dict[str, np.ndarray] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, request: int | tuple[int, int]) -> dict[str, Tensor]:
        """Return a random crop. ``request`` is an image's index, or (index, crop size)."""
        index, size = request if isinstance(request, tuple) else (request, self.crop_size)
        if self._cumulative_shares:
            (index,) = random.choices(range(len(self)), cum_weights=self._cumulative_shares)
        crop = random_crop(self._first_readable(index), size, self.min_share)
        return {"inputs": torch.from_numpy(crop).permute(2, 0, 1)}

    def _first_readable(self, index: int) -> np.ndarray:
        """Read the image, or the next one that decodes: the header check misses some damage."""
        for step in range(len(self)):
            path = self.paths[(index + step) % len(self)]
            try:
                return self._read(path)
            except BadSample as error:
                print_log(f"Skipping {path}: {error}", "current", logging.WARNING)
        raise DataError("None of the images can be decoded. Replace them.")

    def _read(self, path: str) -> np.ndarray:
        if path in self._cache:
            return self._cache[path]
        image = read_image(path, white=self.white_levels[path])
        scale = _MAX_DOWNSCALE * self.crop_size / min(image.shape[:2])
        if scale < 1:
            image = _resized(image, [round(side * scale) for side in image.shape[1::-1]])
        if self._cached_bytes + image.nbytes <= _CACHE_BYTES:
            self._cache[path] = image
            self._cached_bytes += image.nbytes
        return image


@DATA_SAMPLERS.register_module()
class GrowingCrops(Sampler[list[tuple[int, int]]]):
    """Batches for ``UnlabelledCrops`` whose crops grow from ``smallest`` to its ``crop_size``.

    Small crops are the most cost-effective. The final, large ones adapt the network to real sizes.
    """

    def __init__(
        self, sampler: InfiniteSampler, batch_size: int, smallest: int = _MIN_CROP_SIZE
    ) -> None:
        self.sampler = sampler
        self.batch_size = batch_size
        self.smallest = smallest

    def __len__(self) -> int:
        return math.ceil(len(self.sampler) / self.batch_size)

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        steps = MessageHub.get_current_instance().get_info("max_iters")
        indices = iter(self.sampler)
        for step in count():
            side = crop_side(step / steps, self.sampler.dataset.crop_size, self.smallest)
            yield [(index, side) for index in islice(indices, self.batch_size)]

    def growth_ahead(self, progress: float) -> float:
        """Return the mean area of the crops after this fraction of training, over the present's."""
        largest = self.sampler.dataset.crop_size
        mean_area = sum(
            side**2 * max(0, end - max(start, progress)) / (1 - progress)
            for side, start, end in _schedule(largest, self.smallest)
        )
        return mean_area / crop_side(progress, largest, self.smallest) ** 2


def random_crop(image: np.ndarray, size: int, min_share: float) -> np.ndarray:
    """Return a (size, size, 3) RGB crop of a BGR image, as ``UnlabelledCrops`` describes it."""
    height, width = image.shape[:2]
    largest = min(height, width)
    smallest = min(min_share * largest, size)
    side = max(1, round(smallest * (largest / smallest) ** random.random()))
    top, left = random.randint(0, height - side), random.randint(0, width - side)
    crop = _resized(image[top : top + side, left : left + side], (size, size))
    if random.choice((False, True)):
        crop = cv2.flip(crop, 1)
    return cv2.cvtColor(crop, cv2.COLOR_BGR2RGB)


def crop_side(progress: float, largest: int, smallest: int = _MIN_CROP_SIZE) -> int:
    """Return the crop size at this fraction of training, a multiple of 32."""
    for side, _, end in _schedule(largest, smallest):
        if progress < end:
            return side
    return largest


def _schedule(largest: int, smallest: int) -> list[tuple[int, float, float]]:
    """Return each crop size, with the fractions of training at which it starts and ends.

    Larger sizes cost more, so each size gets a number of steps in inverse proportion to it.
    """
    sides = range(min(smallest, largest), largest + 1, 32)
    bounds = list(accumulate((1 / side for side in sides), initial=0.0))
    fractions = [bound / bounds[-1] for bound in bounds]
    return list(zip(sides, fractions[:-1], fractions[1:], strict=True))


def _cumulative_shares(
    readable: Sequence[str], groups: Sequence[dict[str, int]], shares: Sequence[float]
) -> list[float]:
    weights = dict.fromkeys(readable, 0.0)
    for group, share in zip(groups, shares, strict=True):
        members = [path for path in group if path in weights]
        for path in members:
            weights[path] += share / len(members)
    return list(accumulate(weights.values()))


def _resized(image: np.ndarray, size: Sequence[int]) -> np.ndarray:
    method = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, tuple(size), interpolation=method)
