"""The optimisers, schedule and mixed precision that configs can name."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from mmengine.optim import AmpOptimWrapper, DefaultOptimWrapperConstructor, OptimWrapper, PolyLR
from mmengine.registry import (
    OPTIM_WRAPPER_CONSTRUCTORS,
    OPTIM_WRAPPERS,
    OPTIMIZERS,
    PARAM_SCHEDULERS,
)
from torch import Tensor, nn
from torch.optim import Optimizer

from .errors import NO_MIXED_PRECISION, ConfigError

Group = dict[str, Any]
# Five rounds of this odd polynomial take singular values from 0.003 upwards to between 0.6 and 1.2.
_LINEAR, _CUBIC, _QUINTIC, _ROUNDS = 3.4445, -4.775, 2.0315, 5
_ADAMW_UPDATE_SIZE = 0.2  # Its usual root mean square (Liu and others, 2025).
_SMALLEST_SIDE = 8
_NEGLIGIBLE = 1e-12  # Far below AdamW's eps, and with a square that is still a normal float.
# mmdet's and mmseg's know their own backbones by name, and raise NotImplementedError for others.
_STOCK_CONSTRUCTORS = ("LearningRateDecayOptimizerConstructor", "LayerDecayOptimizerConstructor")
_NOT_DECAYED = ("temperature", "pos_embed")


def cpu_has_bfloat16() -> bool:
    """AVX-512's own instructions, which AMX implies. Emulated, it is slower than float32."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def _widened(output: object) -> object:
    if isinstance(output, Tensor):
        return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output
    if isinstance(output, list | tuple) and type(output) in (list, tuple):
        return type(output)(map(_widened, output))
    return output


@contextmanager
def float32_outputs(model: nn.Module) -> Iterator[None]:
    """Of the neck and heads, whose type mmdet gives to its anchors, RoIs and scores.

    In half precision those are rounded by whole pixels, and mmcv's ``batched_nms`` fails on them.
    """
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("neck", "head")):
                hooks.enter_context(module.register_forward_hook(lambda *call: _widened(call[2])))
        yield


def check_mixed_precision(device_kind: str) -> None:
    if device_kind != "cuda" and not (device_kind == "cpu" and cpu_has_bfloat16()):
        raise ConfigError(NO_MIXED_PRECISION)


@contextmanager
def mixed_precision(model: nn.Module) -> Iterator[None]:
    """For inference: bfloat16 on a CPU, and float16 on a GPU."""
    with torch.autocast(next(model.parameters()).device.type), float32_outputs(model):
        yield


@OPTIM_WRAPPERS.register_module()
class SafeAmpOptimWrapper(AmpOptimWrapper):
    """Takes the place, and the arguments, of AmpOptimWrapper."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), float32_outputs(model):
            yield


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Runs convs and matrix products in bfloat16 on a CPU that has it, and in float32 elsewhere.

    The weights stay float32 and no loss is scaled, so a run can move between machines.
    """

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        autocast = torch.autocast("cpu", torch.bfloat16, enabled=cpu_has_bfloat16())
        with super().optim_context(model), autocast, float32_outputs(model):
            yield


def orthogonalised(matrices: Tensor, in_bfloat16: bool = False) -> Tensor:
    """(count, rows, columns) with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, in_bfloat16).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if not in_bfloat16:
        return _after_rounds(matrices, _ROUNDS)
    # Rounding errors grow with each round, until the square product is taken afresh.
    return _after_rounds(_after_rounds(matrices.bfloat16(), _ROUNDS - 2), 2).float()


def _after_rounds(matrices: Tensor, rounds: int) -> Tensor:
    # Iterating on the small square product takes about half the work of iterating on a wide matrix.
    gram, factor = matrices @ matrices.mT, None
    for rounds_left in reversed(range(rounds)):
        step = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        step.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        factor = step if factor is None else step @ factor
        if rounds_left:
            gram = step @ gram @ step
    assert factor is not None
    return factor @ matrices


def _is_matrix(parameter: Tensor) -> bool:
    """Depthwise convs, the first conv and the narrowest output layers are not."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) >= _SMALLEST_SIDE


@OPTIMIZERS.register_module()
class MuonWithAdamW(torch.optim.AdamW):
    """Muon for convs and linear layers with 8 or more inputs and outputs; AdamW for the rest.

    Muon's updates are scaled to the size of AdamW's, so one ``lr`` and ``weight_decay`` serve both.
    Its momentum is ``betas[0]``, in Nesterov's form.

    With small batches on a CPU, orthogonalising can take half of a step. A group's ``period`` of N
    lets its matrices take turns: each moves at every Nth step, N times as far, along a momentum
    that has seen every gradient.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        foreach: bool | None = None,
        period: int = 1,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, foreach=foreach)
        self.defaults["period"] = period
        for group in self.param_groups:
            if type(given := group.setdefault("period", period)) is not int or given < 1:
                raise ConfigError(f"Muon's period is {given!r}. Give a number of steps, from 1.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # AdamW's own expects its step count in every parameter's state.
        torch.optim.Optimizer.__setstate__(self, state)
        for group in self.param_groups:  # Another PyTorch may have had fewer settings.
            group.update({**self.defaults, **group})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step_adamw()
        matrices = [(p, g) for g in self.param_groups for p in g["params"] if _is_matrix(p)]
        by_shape: dict[object, list[tuple[Tensor, Group]]] = defaultdict(list)
        for place, (each, group) in enumerate(matrices):
            if each.grad is None:
                continue
            if (self._take_in(each, group) + place) % group["period"] == 0:
                by_shape[each.shape, each.device].append((each, group))
        for alike in by_shape.values():
            directions = [self._direction(each, group) for each, group in alike]
            updates = orthogonalised(
                torch.stack(directions), directions[0].is_cpu and cpu_has_bfloat16()
            )
            for (each, group), update in zip(alike, updates, strict=True):
                rate = group["lr"] * group["period"]
                size = rate * _ADAMW_UPDATE_SIZE * max(update.shape) ** 0.5
                each.mul_(1 - rate * group["weight_decay"])
                each.sub_(update.reshape(each.shape).to(each.dtype), alpha=size)
        return loss

    def _step_adamw(self) -> None:
        """Step the other parameters. Groups with equal settings are merged, to save calls."""
        merged: dict[str, Group] = {}
        for group in self.param_groups:
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            params = merged.setdefault(repr(settings), {**settings, "params": []})["params"]
            params += [param for param in group["params"] if not _is_matrix(param)]
        groups, self.param_groups = self.param_groups, list(merged.values())
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _take_in(self, parameter: Tensor, group: Group) -> int:
        """Add its gradient to its momentum, and return how many it has had."""
        state = self.state[parameter]
        if not state:
            state["momentum"] = torch.zeros_like(parameter)
        state["momentum"].lerp_(parameter.grad, 1 - group["betas"][0])
        state["gradients"] = state.get("gradients", 0) + 1
        return state["gradients"]

    def _direction(self, parameter: Tensor, group: Group) -> Tensor:
        direction, gradient = self.state[parameter]["momentum"], parameter.grad
        assert gradient is not None
        if direction.is_cpu:
            # A dead unit's momentum fades into subnormal floats, which slow a CPU many times over.
            torch.hardshrink(direction, _NEGLIGIBLE, out=direction)
        if group["period"] == 1:  # Otherwise Nesterov's form would favour every Nth batch.
            direction = gradient.lerp(direction, group["betas"][0])
        return direction.flatten(1).float()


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


def is_stock_layer_decay(optim_wrapper: Mapping[str, Any]) -> bool:
    constructor = optim_wrapper.get("constructor")
    name = str(getattr(constructor, "__name__", constructor))
    return name.rpartition(".")[2] in _STOCK_CONSTRUCTORS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class StagedLayerDecay(DefaultOptimWrapperConstructor):
    """The toolboxes' layer-wise decay, for SCFormer and IFormer. Only matrices get weight decay.

    Beside mmengine's own keys, ``paramwise_cfg`` takes:
        decay_rate: Each layer's rate over the next one's. ``layer_decay_rate`` is the same.
        decay_type: 'layer_wise' (the default), or 'stage_wise' for one rate in each stage.
        num_layers: Between the stem and the heads; by default the blocks, or the stages. Blocks
            are spread evenly over them, and stages take the first four.
    """

    def __init__(
        self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None
    ) -> None:
        super().__init__(optim_wrapper_cfg, paramwise_cfg)
        settings = self.paramwise_cfg
        self.rate = settings.get("decay_rate", settings.get("layer_decay_rate"))
        self.kind = settings.get("decay_type", "layer_wise")
        self.layers = settings.get("num_layers")
        if not (isinstance(self.rate, int | float) and 0 < self.rate <= 1):
            raise ConfigError(f"paramwise_cfg.decay_rate must be in (0, 1], not {self.rate!r}.")
        if self.kind not in ("layer_wise", "layer_wise_vit", "stage_wise"):
            raise ConfigError(
                f"decay_type must be 'layer_wise' or 'stage_wise', not {self.kind!r}."
            )
        fewest = 4 if self.kind == "stage_wise" else 1
        if self.layers is not None and not (isinstance(self.layers, int) and self.layers >= fewest):
            raise ConfigError(f"num_layers must be {fewest} or more, not {self.layers!r}.")

    def add_params(
        self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:  # The parent calls this again for each child.
            return
        places = {
            parameter: (backbone, key)
            for backbone in module.modules()
            if hasattr(backbone, "stage_of")
            for key, parameter in backbone.named_parameters()
        }
        if not places:
            raise ConfigError("StagedLayerDecay found no SCFormer or IFormer in the model.")
        for group in params:
            (parameter,) = group["params"]
            backbone, key = places.get(parameter, (None, ""))
            if parameter.ndim <= 1 or any(word in key for word in _NOT_DECAYED):
                group["weight_decay"] = 0.0
            below = self._layers_below_heads(backbone, key) if backbone else 0
            group["lr"] = group.get("lr", self.base_lr) * self.rate**below

    def _layers_below_heads(self, backbone: Any, key: str) -> int:
        if (stage := backbone.stage_of(key)) is None:
            return 0
        if self.kind == "stage_wise":
            return (self.layers or backbone.num_stages) - stage
        depth, count = backbone.get_layer_depth(key)
        layers = self.layers or count - 2
        return layers + 1 - math.ceil(depth * layers / (count - 2))
