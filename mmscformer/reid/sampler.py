"""Batches of whole people, each seen equally often in both modalities."""

import math
from collections.abc import Iterator

import numpy as np
from mmengine.dataset import DefaultSampler
from mmengine.registry import DATA_SAMPLERS
from torch.utils.data import Sampler

from ..errors import ConfigError
from .layouts import Shot


@DATA_SAMPLERS.register_module()
class IdentityBatchSampler(Sampler[list[int]]):
    """Each step draws distinct people for all the processes, and gives each process its share.

    So two processes at a batch of 32 see exactly what one sees at 64. An epoch draws about as
    many pictures of each modality as the larger one has.

    Args:
        sampler: A DefaultSampler, for its data set, seed, epoch and rank.
        batch_size: Of one process: a multiple of ``2 * per_modality``.
        per_modality: A person's pictures of each kind. Too few are drawn with repeats.
    """

    def __init__(self, sampler: DefaultSampler, batch_size: int, per_modality: int = 4) -> None:
        self.sampler, self.batch_size, self.per_modality = sampler, batch_size, per_modality
        people: dict[int, tuple[list[int], list[int]]] = {}
        for index in range(len(sampler.dataset)):
            shot = Shot(*sampler.dataset.get_data_info(index)["shot"])
            people.setdefault(shot.identity, ([], []))[shot.infrared].append(index)
        self.people = [pools for pools in people.values() if all(pools)]
        self.per_process, rest = divmod(batch_size, 2 * per_modality)
        self.per_step = self.per_process * sampler.world_size
        if rest or self.per_process < 2 or self.per_step > len(self.people):
            raise ConfigError(
                f"train_dataloader.batch_size is {batch_size}. It must be a multiple of "
                f"{2 * per_modality}, a person's pictures, and hold two people or more. All the "
                f"processes together can take no more than the {len(self.people)} that there are."
            )

    def __len__(self) -> int:
        larger = max(sum(len(pools[kind]) for pools in self.people) for kind in (0, 1))
        return math.ceil(larger / (self.per_step * self.per_modality))

    def __iter__(self) -> Iterator[list[int]]:
        rng = np.random.default_rng([self.sampler.seed, self.sampler.epoch])
        start = self.sampler.rank * self.batch_size
        for _ in range(len(self)):
            indices = [
                int(index)
                for person in rng.choice(len(self.people), self.per_step, replace=False)
                for pool in self.people[person]
                for index in rng.choice(pool, self.per_modality, len(pool) < self.per_modality)
            ]
            yield indices[start : start + self.batch_size]
