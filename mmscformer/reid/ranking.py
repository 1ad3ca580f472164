"""Ranks a gallery for all the queries at once, and scores the ranking."""

from typing import NamedTuple

import torch
from torch import Tensor

RANKS = (1, 10, 20)


class Ranking(NamedTuple):
    """Each is (queries, gallery), with the best match first and the dropped pairs last."""

    order: Tensor  # Places in the gallery.
    identities: Tensor
    is_kept: Tensor
    is_correct: Tensor


def rank(similarity: Tensor, query_ids: Tensor, gallery_ids: Tensor, dropped: Tensor) -> Ranking:
    order = similarity.masked_fill(dropped, -torch.inf).argsort(dim=1, descending=True, stable=True)
    identities, is_kept = gallery_ids[order], ~dropped.gather(1, order)
    return Ranking(order, identities, is_kept, is_kept & (identities == query_ids[:, None]))


def score(ranking: Ranking) -> dict[str, float]:
    """rank-1, -10, -20, mAP and mINP in per cent, over the queries that have a correct picture."""
    is_scored = ranking.is_correct.any(1)
    identities, is_correct = ranking.identities[is_scored], ranking.is_correct[is_scored]
    length = is_correct.shape[1]
    places = torch.arange(1, length + 1).expand_as(is_correct)
    found = is_correct.sum(1).double()
    precision = (is_correct.cumsum(1).double() / places * is_correct).sum(1) / found
    penalty = found / (places * is_correct).amax(1)

    # CMC counts people, not pictures: those who appear before the first correct picture.
    people, person = ranking.identities[0].unique(), identities.contiguous()
    never = torch.full((len(person), len(people)), length + 1)
    first_seen = never.scatter_reduce(1, torch.searchsorted(people, person), places, "amin")
    first_correct = places.masked_fill(~is_correct, length + 1).amin(1, keepdim=True)
    ahead = (first_seen < first_correct).sum(1)
    values = {f"rank-{k}": (ahead < k).double() for k in RANKS} | {
        "mAP": precision,
        "mINP": penalty,
    }
    return {name: 100 * float(each.mean()) for name, each in values.items()}
