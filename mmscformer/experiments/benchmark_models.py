"""What is timed: one of our backbones, one of timm's, or a config's whole model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from ..backbones import BACKBONES, backbones_in
from ..backbones.base import StagedBackbone
from ..engine.compile import allow_many_graphs, compile_backbones
from ..engine.cpu import optimize_for_cpu_training
from ..errors import ConfigError
from ..extras import require
from ..fileio import PathLike
from ..inference.fuse import fold_following_norm, fold_preceding_norm, fuse_in_place
from ..inference.load_model import load_trained
from ..inference.load_timm import is_timm_name
from ..inference.measure import Call, count_macs, count_parameters, time_interleaved
from ..inference.onnx_export import onnxruntime_session, openvino_session, to_onnx
from ..tasks import PredictionTask, task_of
from .loaded_model import names_config

Forward = Callable[..., Any]
_SESSIONS = {"onnxruntime": onnxruntime_session, "openvino": openvino_session}
_LAYOUTS = (torch.channels_last, torch.contiguous_format)
_ROUNDS_TO_CHOOSE = 3
# For each variant, the side at which the paper compares it, and with whom.
GROUPS = {
    "scformer_xxs": (224, ("mobileone_s0",)),
    "scformer_xs": (224, ("swiftformer_xs", "fastvit_t8")),
    "scformer_s": (224, ("swiftformer_s", "fastvit_t12")),
    "scformer_m": (512, ("resnet50", "poolformer_s12", "fastvit_sa12", "swiftformer_l1")),
    "scformer_ml": (512, ("resnet101", "poolformer_s24", "fastvit_sa24", "swiftformer_l3")),
    "scformer_l": (512, ("poolformer_s36", "fastvit_sa36")),
}


@dataclass(frozen=True)
class Setting:
    size: tuple[int, int]
    batch: int
    dtype: torch.dtype
    device: torch.device

    def images(self) -> Tensor:
        return torch.randn(self.batch, 3, *self.size, device=self.device)

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:  # torch 2.1 refuses it, even when disabled.
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


class Backbone:
    """One of ours, from images to four maps."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self.name, self.model = name, model.eval()
        self._graphs: dict[Setting, bytes] = {}

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        """Parameters, and MACs for one image."""
        images = torch.zeros(1, 3, *size)
        return count_parameters(self.model), count_macs(lambda: self.model(images))

    def optimised(self) -> nn.Module:
        return fuse_in_place(copy.deepcopy(self.model))

    def plain(self) -> nn.Module:
        model = copy.deepcopy(self.model)
        for backbone in backbones_in(model):
            backbone.memory_format = torch.contiguous_format
        return model

    def inference(self, runtime: str, setting: Setting) -> Call:
        images = setting.images().to(setting.dtype)
        if runtime in _SESSIONS:
            if setting not in self._graphs:
                self._graphs = {setting: to_onnx(self.optimised(), images)}
            session, pixels = _SESSIONS[runtime](self._graphs[setting]), images.numpy()
            return lambda: session(pixels)
        if runtime == "plain":
            model = self.plain().to(setting.device, setting.dtype)
        else:
            model, images = self._fastest_form(runtime, images)
        forward: Forward = model
        if runtime.startswith("compile"):
            forward = _compiled(model, images, runtime == "compile-graphs")
        call = torch.no_grad()(lambda: forward(images))
        return _captured(call) if runtime == "cuda-graphs" else call

    def _fastest_form(self, runtime: str, images: Tensor) -> tuple[nn.Module, Tensor]:
        return self.optimised().to(images), images.contiguous(memory_format=torch.channels_last)

    def training(self, runtime: str, setting: Setting, with_cp: bool) -> Call:
        """Forward, backward and an AdamW step."""
        model = self.plain() if runtime == "plain" else copy.deepcopy(self.model)
        model.to(setting.device).train()
        optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6)
        loss = self._loss(self._for_training(model, runtime, with_cp), runtime, setting)

        def step() -> None:
            with setting.autocast():
                total = loss()
            total.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    def _for_training(self, model: nn.Module, runtime: str, with_cp: bool) -> Forward:
        for backbone in backbones_in(model):
            backbone.with_cp |= with_cp
        if runtime == "compile":
            compile_backbones(model, dynamic=False)
        return model

    def _loss(self, model: Forward, runtime: str, setting: Setting) -> Callable[[], Tensor]:
        images = setting.images().contiguous(memory_format=_training_layout(runtime))
        return lambda: torch.stack([each.float().square().mean() for each in model(images)]).sum()


class Peer(Backbone):
    """One of timm's: reparameterised, with its norms folded, in the fastest form that we find."""

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        return Backbone(self.name, reparameterised(self.model)).counts(size)

    def _example(self) -> Tensor:
        cfg: Any = self.model.pretrained_cfg
        return torch.randn(1, *(cfg["input_size"] if cfg["fixed_input_size"] else (3, 64, 64)))

    def optimised(self) -> nn.Module:
        return with_norms_folded(reparameterised(self.model), self._example())

    @torch.no_grad()
    def _fastest_form(self, runtime: str, images: Tensor) -> tuple[nn.Module, Tensor]:
        model = self.optimised()
        forms = [
            (
                copy.deepcopy(model).to(images).to(memory_format=layout),
                images.contiguous(memory_format=layout),
            )
            for layout in _LAYOUTS
        ]
        calls = {place: partial(model, given) for place, (model, given) in enumerate(forms)}
        times, errors = time_interleaved(calls, images.device, _ROUNDS_TO_CHOOSE)
        if not times:
            raise errors[0]
        return forms[min(times, key=times.__getitem__)]

    def _for_training(self, model: nn.Module, runtime: str, with_cp: bool) -> Forward:
        model.to(memory_format=_training_layout(runtime))
        # Its stages recompute block by block, as ours do. A ResNet has none, so whole layers do.
        stages: list[Any] = [
            each for each in model.modules() if hasattr(each, "grad_checkpointing")
        ]
        for stage in stages[1:] or stages:
            stage.grad_checkpointing = with_cp
        return torch.compile(model, dynamic=False) if runtime == "compile" else model


class WholeModel(Backbone):
    """A config's model, from decoded images of the given size to its predictions."""

    def __init__(
        self, config: str, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None
    ) -> None:
        trained = load_trained(config, checkpoint, cfg_options)
        super().__init__(Path(config).name.removesuffix(".py"), trained.model)
        self.scope = trained.cfg.get("default_scope")
        task = task_of(trained.cfg)
        if not isinstance(task, PredictionTask):
            raise ConfigError(f"{config} is no detector, segmentor or classifier.")
        self.make_sample = task.dummy_sample
        if checkpoint is None:  # Random weights find nothing, and the mask head would not run.
            for name, parameter in self.model.named_parameters():
                if name.endswith("fc_cls.bias"):
                    parameter.data[0] += 3

    def _batch(self, size: tuple[int, int], count: int) -> Callable[[], dict[str, object]]:
        sample = self.make_sample(*size)
        sample.set_metainfo(dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
        pixels = torch.randint(0, 256, (3, *size), dtype=torch.uint8)
        batch = pseudo_collate([{"inputs": pixels, "data_samples": sample}] * count)
        return lambda: {**batch, "data_samples": [each.clone() for each in batch["data_samples"]]}

    @contextmanager
    def _scoped(self) -> Iterator[None]:
        with DefaultScope.overwrite_default_scope(self.scope):
            yield

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        model: BaseModel = self.model
        with self._scoped():
            macs = count_macs(lambda: model.test_step(self._batch(size, 1)()))
        return count_parameters(model), macs

    def inference(self, runtime: str, setting: Setting) -> Call:
        if runtime not in ("plain", "eager", "compile"):
            raise ConfigError("whole models are timed in plain, eager and compile only")
        model: BaseModel = (self.plain() if runtime == "plain" else self.optimised()).to(
            setting.device
        )
        if runtime == "compile":
            compile_backbones(model, dynamic=False)
        batch = self._batch(setting.size, setting.batch)

        def call() -> object:
            with torch.no_grad(), setting.autocast():
                return model.test_step(batch())

        return call

    def _loss(self, model: BaseModel, runtime: str, setting: Setting) -> Callable[[], Tensor]:
        if runtime == "eager":
            optimize_for_cpu_training(model)
        batch = self._batch(setting.size, setting.batch)
        if getattr(model.data_preprocessor, "size", None):  # mmseg's crop size.
            model.data_preprocessor.size = setting.size

        def loss() -> Tensor:
            with self._scoped():
                losses = model(**model.data_preprocessor(batch(), True), mode="loss")
            return model.parse_losses(losses)[0]

        return loss


def _training_layout(runtime: str) -> torch.memory_format:
    return torch.contiguous_format if runtime == "plain" else StagedBackbone.memory_format


def build_timed_model(
    name: str, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None
) -> Backbone:
    if name in BACKBONES:
        family, arch = BACKBONES[name]
        return Backbone(name, family(arch))
    if names_config(name):
        return WholeModel(name, checkpoint, cfg_options)
    if is_timm_name(name):
        return Peer(name, build_peer(name.removeprefix("timm/")))
    raise ConfigError(
        f"{name} is not a config, a timm model, or one of our backbones: {', '.join(BACKBONES)}."
    )


def _compiled(model: nn.Module, images: Tensor, with_graphs: bool) -> Forward:
    import torch._inductor.config

    allow_many_graphs()
    compiled = torch.compile(model, dynamic=False, mode="reduce-overhead" if with_graphs else None)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        compiled(images)
    return compiled


def _captured(call: Call) -> Call:
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    # The graph reads and writes their memory, so both must stay alive.
    return lambda _alive=(call, outputs): graph.replay()  # type: ignore[misc]


def build_peer(name: str) -> nn.Module:
    """The backbone alone, with random weights."""
    try:
        return require("timm").create_model(name, features_only=True)
    except RuntimeError as error:
        raise ConfigError(f"timm cannot build {name} as a backbone: {error}") from error


def reparameterised(model: nn.Module) -> nn.Module:
    """A copy with its training-time branches merged."""
    return require("timm.utils").reparameterize_model(model.eval()).eval()


@torch.no_grad()
def with_norms_folded(model: nn.Module, example: Tensor) -> nn.Module:
    """A copy in which each BatchNorm after a conv, or before a 1x1 conv, is part of that conv.

    Neighbours are found by watching one call. If that changes the result, none is folded.
    """
    folded = copy.deepcopy(model)
    done = set()
    for first, second in _neighbours(folded, example, (nn.Conv2d, nn.BatchNorm2d)):
        if type(first) is nn.Conv2d and isinstance(second, nn.BatchNorm2d):
            norm = second
            fold_following_norm(first, norm)
        elif type(first) is nn.BatchNorm2d and first not in done and _is_pointwise(second):
            norm = first
            fold_preceding_norm(norm, second)
        else:
            continue
        done.add(norm)
        # timm's BatchNormAct2d holds its activation.
        _replace(folded, norm, getattr(norm, "act", nn.Identity()))
    return folded if _agree(folded, model, example) else model


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    parent, _, name = next(n for n, each in model.named_modules() if each is old).rpartition(".")
    setattr(model.get_submodule(parent), name, new)


def _agree(changed: nn.Module, model: nn.Module, example: Tensor) -> bool:
    pairs = zip(changed(example), model(example), strict=True)
    return all((a - b).norm() <= 1e-3 * b.norm() for a, b in pairs)


def _is_pointwise(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.groups == 1


def _neighbours(
    model: nn.Module, example: Tensor, kinds: tuple[type, ...]
) -> list[tuple[Any, Any]]:
    """Pairs of layers of these kinds, where the second, and no other, reads the first's output."""
    # The tensor is held, so its id stays unique. Its version tells of a shortcut added in place.
    makers: dict[int, tuple[nn.Module, Tensor, int]] = {}
    readers: dict[nn.Module, list[nn.Module]] = {}

    def note_reader(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        maker, _, version = makers.get(id(inputs[0]), (None, None, None))
        if maker and version == inputs[0]._version:
            readers.setdefault(maker, []).append(module)

    def note_maker(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        makers[id(output)] = module, output, output._version

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, kinds):
                hooks.enter_context(layer.register_forward_pre_hook(note_reader))
                hooks.enter_context(layer.register_forward_hook(note_maker))
        model(example)
    return [(maker, each[0]) for maker, each in readers.items() if len(each) == 1]
