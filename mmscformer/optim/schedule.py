"""A learning rate whose shape follows the length of the run."""

from typing import Any

from mmengine.optim import OptimWrapper, PolyLR
from mmengine.registry import PARAM_SCHEDULERS
from torch.optim import Optimizer

from ..errors import ConfigError


@PARAM_SCHEDULERS.register_module()
class HoldThenDecayLR(PolyLR):
    """Holds the rate, then lowers it in a straight line that reaches 0 as the run ends.

    Args:
        decay_share: The part of the run over which it falls.
        kwargs: ``begin``, ``end`` and ``by_epoch``, as for any scheduler.
    """

    def __init__(
        self, optimizer: Optimizer | OptimWrapper, decay_share: float = 0.6, **kwargs: Any
    ) -> None:
        if not 0 < decay_share <= 1:
            raise ConfigError(f"decay_share must be above 0 and at most 1, not {decay_share}.")
        self.decay_share = decay_share
        super().__init__(optimizer, **kwargs)

    def _factor(self, step: int) -> float:
        return min(1, (1 - step / (self.end - self.begin)) / self.decay_share)

    def _get_value(self) -> list[float]:
        # As a ratio, like mmengine's own, so that it combines with a warm-up.
        ratio = self._factor(self.last_step) / self._factor(self.last_step - 1)
        return [group[self.param_name] * ratio for group in self.optimizer.param_groups]
