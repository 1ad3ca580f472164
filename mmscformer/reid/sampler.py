"""Samples batches by identity, with as many visible as infrared images of each person."""

import math
from collections.abc import Iterator

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import Sampler

from ..errors import ConfigError
from .datasets import Shot


@DATA_SAMPLERS.register_module()
class IdentityBatchSampler(Sampler[list[int]]):
    """Draws distinct people for each step's total batch, and gives each rank its slice.

    So two ranks with a batch of 32 see exactly what one sees with 64. An epoch draws about as
    many images of each modality as the larger modality has.

    Args:
        sampler: A DefaultSampler, which provides the dataset, seed, epoch and rank.
        batch_size: The batch size of one rank. If the total is not a multiple of
            ``2 * per_modality``, the last person has fewer images.
        per_modality: The images per person and modality. A person who has fewer is sampled with
            replacement.
    """

    def __init__(self, sampler: DefaultSampler, batch_size: int, per_modality: int = 4) -> None:
        self.sampler, self.batch_size, self.per_modality = sampler, batch_size, per_modality
        people: dict[int, tuple[list[int], list[int]]] = {}
        for index in range(len(sampler.dataset)):
            shot = Shot(*sampler.dataset.get_data_info(index)["shot"])
            people.setdefault(shot.identity, ([], []))[shot.infrared].append(index)
        self.people = [pools for pools in people.values() if all(pools)]
        self.people_per_step = math.ceil(batch_size * sampler.world_size / (2 * per_modality))
        # Each process must run both stems, or the others would wait for its gradients.
        if batch_size <= per_modality or not 2 <= self.people_per_step <= len(self.people):
            raise ConfigError(
                f"A batch of {batch_size} in each of {sampler.world_size} process(es) does not "
                f"fit. Each needs more than {per_modality} images, and together they must hold "
                f"from 2 to {len(self.people)} people of {2 * per_modality} images. Change "
                "train_dataloader.batch_size or the number of GPUs."
            )

    def __len__(self) -> int:
        larger = max(sum(len(pools[modality]) for pools in self.people) for modality in (0, 1))
        return math.ceil(2 * larger / (self.batch_size * self.sampler.world_size))

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.sampler.seed, self.sampler.epoch])
        start = self.sampler.rank * self.batch_size
        for _ in range(len(self)):
            indices = [
                int(index)
                for person in rng.choice(len(self.people), self.people_per_step, replace=False)
                for pool in self.people[person]
                for index in rng.choice(
                    pool, self.per_modality, replace=len(pool) < self.per_modality
                )
            ]
            yield indices[start : start + self.batch_size]
