"""A SyncBatchNorm that never makes the host wait for the device, and that runs on CPUs too.

PyTorch's own reads the device three times in each layer, to leave out ranks that have no samples.
A backbone always has samples.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


class AllRanksBatchNorm(nn.BatchNorm2d):
    """BatchNorm over the batches of all processes. Each pass makes one collective call."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and dist.is_initialized()):
            return super().forward(x)
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            mean, var, count = _statistics_of_all_ranks(x)
            self._update_running_statistics(mean, var * (count / (count - 1)))
        return _NormaliseOverRanks.apply(x, self.weight, self.bias, mean, var, count, self.eps)

    def _update_running_statistics(self, mean: Tensor, unbiased_var: Tensor) -> None:
        running: list[Any] = [self.running_mean, self.running_var, self.num_batches_tracked]
        running[2] += 1
        torch._foreach_lerp_(running[:2], [mean, unbiased_var], self.momentum or 0)


def _statistics_of_all_ranks(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's mean and biased variance, and the number of values behind them."""
    # Unlike var_mean, this is as fast as BatchNorm itself. Its results are in float32 or better.
    is_cpu_half = x.is_cpu and x.dtype.itemsize < 4
    mean, var = torch.batch_norm_update_stats(x.float() if is_cpu_half else x, None, None, 0.0)
    count = mean.new_full((1,), x.numel() // x.shape[1])
    local = torch.cat([mean, var, count])
    gathered = local.new_empty(dist.get_world_size() * len(local))
    if dist.get_backend() == dist.Backend.GLOO:  # It cannot always gather into one tensor.
        dist.all_gather(list(gathered.view(-1, len(local))), local)
    else:
        dist.all_gather_into_tensor(gathered, local)
    means, variances, counts = gathered.view(-1, len(local)).split([len(mean), len(mean), 1], 1)
    total = counts.sum()
    shares = counts / total
    mean = (shares * means).sum(0)
    deviations = means - mean
    var = (shares * variances.addcmul(deviations, deviations)).sum(0)
    return mean, var, total


class _NormaliseOverRanks(torch.autograd.Function):
    """Applies statistics that all ranks' inputs went into, and differentiates through them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        var: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, torch.rsqrt(var + eps), count)
        return nn.functional.batch_norm(x, mean, var, weight, bias, training=False, eps=eps)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, count = ctx.saved_tensors
        # These two are the sums of grad * normalised x, and of grad, over this rank's values.
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_std, True, 0.0, [False, True, True]
        )
        sums = torch.stack([grad_weight, grad_bias])
        dist.all_reduce(sums)
        # grad_x = scale * (grad - mean of grad - normalised x * mean of (grad * normalised x))
        scale = weight * inverse_std
        slope, offset = sums * (scale / count)
        slope = slope * inverse_std
        offset = torch.addcmul(offset, slope, mean, value=-1).neg_()
        grad_x = torch.addcmul(offset[:, None, None], x, slope[:, None, None], value=-1)
        grad_x.addcmul_(grad, scale[:, None, None])
        return grad_x.to(x.dtype), grad_weight, grad_bias, None, None, None, None


def replace_sync_batchnorm(backbone: nn.Module) -> None:
    """Give a backbone AllRanksBatchNorm in place of each SyncBatchNorm with the usual settings."""
    for parent in list(backbone.modules()):
        for name, norm in parent.named_children():
            if not isinstance(norm, nn.SyncBatchNorm) or norm.process_group is not None:
                continue
            if norm.affine and norm.track_running_stats and norm.momentum is not None:
                replacement = AllRanksBatchNorm(norm.num_features, norm.eps, norm.momentum)
                for key, tensor in norm.state_dict(keep_vars=True).items():
                    setattr(replacement, key, tensor)
                setattr(parent, name, replacement.train(norm.training))
