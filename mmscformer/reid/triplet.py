"""AGW's weighted triplet loss."""

import torch
import torch.nn.functional as F
from mmengine import dist
from torch import Tensor


def weighted_triplet_loss(features: Tensor, labels: Tensor) -> Tensor:
    """Far positives and near negatives weigh most. An anchor is among its own positives."""
    # Not by matrix products, whose rounding leaves an anchor at a distance from itself.
    distances = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist")
    is_same = labels[:, None] == labels
    positive = distances.masked_fill(~is_same, -torch.inf).softmax(1)
    negative = (-distances).masked_fill(is_same, -torch.inf).softmax(1)
    return F.softplus(((positive - negative) * distances).sum(1)).mean()


def triplet_loss_over_processes(features: Tensor, labels: Tensor) -> Tensor:
    """The loss of the total batch, with the gradient that one process would get for it."""
    count = dist.get_world_size()
    if count == 1:
        return weighted_triplet_loss(features, labels)
    gathered = dist.all_gather(features.detach())
    gathered[dist.get_rank()] = features
    loss = weighted_triplet_loss(torch.cat(gathered), torch.cat(dist.all_gather(labels)))
    # Each process has the gradient of its own share only, and DDP will average them.
    return count * loss - (count - 1) * loss.detach()
