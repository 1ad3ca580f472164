"""The optimisers, schedule and mixed precision that configs can name."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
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

ParamGroup = dict[str, Any]
# Five iterations of this odd polynomial map singular values of 0.003 or more into [0.6, 1.2].
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_UPDATE_RMS = 0.2  # The typical value (Liu et al., 2025).
_MIN_MATRIX_SIDE = 8
_MIN_MOMENTUM = 1e-12  # Far below AdamW's eps, yet its square is not subnormal.
# These constructors of mmdet and mmseg raise NotImplementedError for backbones they do not know.
_STOCK_CONSTRUCTORS = ("LearningRateDecayOptimizerConstructor", "LayerDecayOptimizerConstructor")
_NO_WEIGHT_DECAY = ("temperature", "pos_embed")


def cpu_has_bfloat16() -> bool:
    """Return whether the CPU has AVX-512 BF16, which AMX implies. Emulating bfloat16 is slow."""
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return bool(is_supported())


def _to_float32(output: object) -> object:
    if isinstance(output, Tensor):
        return output.float() if output.dtype in (torch.float16, torch.bfloat16) else output
    if isinstance(output, list | tuple) and type(output) in (list, tuple):
        return type(output)(map(_to_float32, output))
    return output


@contextmanager
def float32_outputs(model: nn.Module) -> Iterator[None]:
    """Cast the outputs of the neck and heads to float32 inside the block.

    mmdet gives their dtype to its anchors, RoIs and scores. In half precision, those would be
    rounded by whole pixels, and mmcv's ``batched_nms`` would fail on them.
    """
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(("neck", "head")):
                hook = module.register_forward_hook(lambda _, inputs, output: _to_float32(output))
                hooks.enter_context(hook)
        yield


def check_mixed_precision(device_type: str) -> None:
    if device_type != "cuda" and not (device_type == "cpu" and cpu_has_bfloat16()):
        raise ConfigError(NO_MIXED_PRECISION)


@contextmanager
def mixed_precision(model: nn.Module) -> Iterator[None]:
    """Run inference in bfloat16 on a CPU, or in float16 on a GPU."""
    with torch.autocast(next(model.parameters()).device.type), float32_outputs(model):
        yield


@OPTIM_WRAPPERS.register_module()
class SafeAmpOptimWrapper(AmpOptimWrapper):
    """A drop-in AmpOptimWrapper that keeps the outputs of the neck and heads in float32."""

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
    """Move the singular values of (batch, rows, columns) near 1, keeping the singular vectors."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT, in_bfloat16).mT
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if not in_bfloat16:
        return _newton_schulz(matrices, _NEWTON_SCHULZ_STEPS)
    # Rounding gives the Gram matrix negative eigenvalues, which grow twelvefold with each iteration
    # and can explode in the third. So it is computed afresh after every two.
    matrices = matrices.bfloat16()
    for remaining in range(_NEWTON_SCHULZ_STEPS, 0, -2):
        matrices = _newton_schulz(matrices, min(2, remaining))
    return matrices.float()


def _newton_schulz(matrices: Tensor, iterations: int) -> Tensor:
    # Iterating on the small Gram matrix takes about half the work of iterating on a wide matrix.
    gram = matrices @ matrices.mT
    factor = None
    for remaining in reversed(range(iterations)):
        step = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)
        step.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        factor = step if factor is None else step @ factor
        if remaining:
            gram = step @ gram @ step
    assert factor is not None
    return factor @ matrices


def _is_matrix(parameter: Tensor) -> bool:
    """Return whether Muon updates it. Depthwise convs, the first conv and tiny heads use AdamW."""
    return parameter.ndim in (2, 4) and min(parameter.shape[:2]) >= _MIN_MATRIX_SIDE


@OPTIMIZERS.register_module()
class MergedAdamW(torch.optim.AdamW):
    """AdamW that steps the groups with equal settings together. Its results and state are AdamW's.

    For a ``paramwise_cfg``, mmengine gives each parameter a group, and AdamW then makes a dozen
    operator calls for each. Our Runner uses this class wherever a config names AdamW.
    """

    def __init__(
        self, params: Iterable[Tensor] | Iterable[ParamGroup], *args: Any, **kwargs: Any
    ) -> None:
        # mmengine gives each parameter a ConfigDict, which is slow to read at every step.
        groups: list[Any] = [dict(item) if isinstance(item, dict) else item for item in params]
        super().__init__(groups, *args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        merged: dict[str, ParamGroup] = {}
        for group in self.param_groups:
            settings = {k: v for k, v in group.items() if k not in ("params", "param_names")}
            params = merged.setdefault(repr(settings), {**settings, "params": []})["params"]
            params += filter(self.uses_adamw, group["params"])
        groups = self.param_groups
        self.param_groups = list(merged.values())
        try:
            return super().step(closure)
        finally:
            self.param_groups = groups

    def uses_adamw(self, param: Tensor) -> bool:
        return True


@OPTIMIZERS.register_module()
class MuonWithAdamW(MergedAdamW):
    """Muon for convs and linear layers with 8 or more inputs and outputs; AdamW for the rest.

    Muon's updates are scaled to the size of AdamW's, so one ``lr`` and ``weight_decay`` serve both.
    Its momentum is ``betas[0]``, in Nesterov's form.

    With small batches on a CPU, orthogonalising can take half of a step. A group's ``period`` of N
    interleaves its matrices: each is updated at every Nth step, with N times the learning rate. Its
    momentum still accumulates every gradient.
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
            given = group.setdefault("period", period)
            if type(given) is not int or given < 1:
                raise ConfigError(f"Muon's period is {given!r}. Give a positive integer.")

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Skip AdamW's method, which expects a step count in every parameter's state.
        torch.optim.Optimizer.__setstate__(self, state)
        for group in self.param_groups:  # The PyTorch that saved it may have had fewer settings.
            group.update({**self.defaults, **group})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        super().step()
        matrices = [(p, g) for g in self.param_groups for p in g["params"] if _is_matrix(p)]
        by_shape: dict[object, list[tuple[Tensor, ParamGroup]]] = defaultdict(list)
        by_beta = defaultdict(list)
        for index, (param, group) in enumerate(matrices):
            if param.grad is None:
                continue
            state = self.state[param]
            if not state:
                state["momentum"] = torch.zeros_like(param)
            state["gradients"] = state.get("gradients", 0) + 1
            by_beta[group["betas"][0]].append(param)
            if (state["gradients"] + index) % group["period"] == 0:
                by_shape[param.shape, param.device].append((param, group))
        for beta, params in by_beta.items():
            torch._foreach_lerp_(self._momenta(params), [p.grad for p in params], 1 - beta)
        for batch in by_shape.values():
            self._step_matrices(batch)
        return loss

    def uses_adamw(self, param: Tensor) -> bool:
        return not _is_matrix(param)

    def _momenta(self, params: list[Tensor]) -> list[Tensor]:
        return [self.state[param]["momentum"] for param in params]

    def _step_matrices(self, batch: list[tuple[Tensor, ParamGroup]]) -> None:
        """Update parameters of one shape together. A GPU waits for the host at every call."""
        by_settings = defaultdict(list)
        for param, group in batch:
            key = group["lr"], group["weight_decay"], group["betas"][0], group["period"]
            by_settings[key].append(param)
        directions: list[Tensor] = []
        for (_, _, beta, period), params in by_settings.items():
            momenta = self._momenta(params)
            for momentum in momenta if params[0].is_cpu else ():
                # A dead unit's momentum decays to subnormal floats, which are very slow on a CPU.
                torch.hardshrink(momentum, _MIN_MOMENTUM, out=momentum)
            # With a period, Nesterov's form would favour every Nth batch.
            gradients: list[Any] = [param.grad for param in params]
            directions += torch._foreach_lerp(gradients, momenta, beta) if period == 1 else momenta
        first = batch[0][0]
        stacked = torch.stack(directions).flatten(2).float()
        updates = orthogonalised(stacked, first.is_cpu and cpu_has_bfloat16())
        size = _ADAMW_UPDATE_RMS * max(updates.shape[1:]) ** 0.5
        # The fused kernels need each update to have the strides of its parameter.
        is_plain = first.ndim == 2 or first.is_contiguous()
        layout = torch.contiguous_format if is_plain else torch.channels_last
        updates = updates.reshape(-1, *first.shape[1:]).to(first.dtype)
        remaining = iter(updates.contiguous(memory_format=layout).split(len(first)))
        for (lr, weight_decay, _, period), params in by_settings.items():
            torch._foreach_mul_(params, 1 - lr * period * weight_decay)
            torch._foreach_sub_(
                params, list(islice(remaining, len(params))), alpha=lr * period * size
            )


@PARAM_SCHEDULERS.register_module()
class HoldThenDecayLR(PolyLR):
    """Holds the learning rate constant, then decays it linearly to reach 0 as the run ends.

    Args:
        decay_share: The fraction of the run over which it decays.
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
        # Like mmengine's schedulers, apply a ratio, so that this combines with a warm-up.
        ratio = self._factor(self.last_step) / self._factor(self.last_step - 1)
        return [group[self.param_name] * ratio for group in self.optimizer.param_groups]


def is_stock_layer_decay(optim_wrapper: Mapping[str, Any]) -> bool:
    constructor = optim_wrapper.get("constructor")
    name = str(getattr(constructor, "__name__", constructor))
    return name.rpartition(".")[2] in _STOCK_CONSTRUCTORS


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class StagedLayerDecay(DefaultOptimWrapperConstructor):
    """Layer-wise learning rate decay for SCFormer and IFormer. Only matrices get weight decay.

    Besides mmengine's own keys, ``paramwise_cfg`` takes:
        decay_rate: The ratio of a layer's learning rate to the next layer's.
            ``layer_decay_rate`` is an alias.
        decay_type: 'layer_wise' (the default), or 'stage_wise' for one learning rate per stage.
        num_layers: The number of layers between the stem and the heads; by default, that of the
            blocks or stages. Blocks are spread evenly over the layers. Stages take the first four.
    """

    def __init__(
        self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None
    ) -> None:
        super().__init__(optim_wrapper_cfg, paramwise_cfg)
        settings = self.paramwise_cfg
        self.decay_rate = settings.get("decay_rate", settings.get("layer_decay_rate"))
        self.decay_type = settings.get("decay_type", "layer_wise")
        self.num_layers = settings.get("num_layers")
        if not (isinstance(self.decay_rate, int | float) and 0 < self.decay_rate <= 1):
            raise ConfigError(
                f"paramwise_cfg.decay_rate must be in (0, 1], not {self.decay_rate!r}."
            )
        if self.decay_type not in ("layer_wise", "layer_wise_vit", "stage_wise"):
            raise ConfigError(
                f"decay_type must be 'layer_wise' or 'stage_wise', not {self.decay_type!r}."
            )
        minimum = 4 if self.decay_type == "stage_wise" else 1
        if self.num_layers is not None and not (
            isinstance(self.num_layers, int) and self.num_layers >= minimum
        ):
            raise ConfigError(f"num_layers must be {minimum} or more, not {self.num_layers!r}.")

    def add_params(
        self, params: list[dict[str, Any]], module: nn.Module, prefix: str = "", **options: Any
    ) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:  # The base class calls this recursively for each child module.
            return
        owners = {
            parameter: (backbone, key)
            for backbone in module.modules()
            if hasattr(backbone, "stage_of")
            for key, parameter in backbone.named_parameters()
        }
        if not owners:
            raise ConfigError("StagedLayerDecay found no SCFormer or IFormer in the model.")
        for group in params:
            (parameter,) = group["params"]
            backbone, key = owners.get(parameter, (None, ""))
            if parameter.ndim <= 1 or any(word in key for word in _NO_WEIGHT_DECAY):
                group["weight_decay"] = 0.0
            exponent = self._layers_below_heads(backbone, key) if backbone else 0
            group["lr"] = group.get("lr", self.base_lr) * self.decay_rate**exponent

    def _layers_below_heads(self, backbone: Any, key: str) -> int:
        stage = backbone.stage_of(key)
        if stage is None:
            return 0
        if self.decay_type == "stage_wise":
            return (self.num_layers or backbone.num_stages) - stage
        depth, count = backbone.get_layer_depth(key)
        layers = self.num_layers or count - 2
        return layers + 1 - math.ceil(depth * layers / (count - 2))
