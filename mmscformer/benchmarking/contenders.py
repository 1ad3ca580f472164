"""What is timed: one of our backbones, one of timm's, or a config's whole model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from ..backbones import BACKBONES, StagedBackbone, backbones_in
from ..backbones.compiling import allow_many_graphs, compile_backbones
from ..deploy.counting import count_macs, count_parameters
from ..deploy.fusion import fuse_in_place
from ..deploy.onnx_graph import onnxruntime_session, openvino_session, to_onnx
from ..errors import ConfigError
from ..files import PathLike
from ..loading.from_config import load_trained
from ..loading.from_timm import is_timm_name
from ..loading.ours_or_timm import names_config
from ..tasks import task_of
from . import peers
from .measuring import Call, interleaved

Forward = Callable[..., Any]
_SESSIONS = {"onnxruntime": onnxruntime_session, "openvino": openvino_session}
_LAYOUTS = (torch.channels_last, torch.contiguous_format)
_ROUNDS_TO_CHOOSE = 3


@dataclass(frozen=True)
class Setting:
    size: tuple[int, int]
    batch: int
    dtype: torch.dtype
    device: torch.device

    def pictures(self) -> Tensor:
        return torch.randn(self.batch, 3, *self.size, device=self.device)

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype == torch.float32:  # torch 2.1 refuses it, even when disabled.
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


class Backbone:
    """One of ours, from pictures to four maps."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self.name, self.model = name, model.eval()
        self._graphs: dict[Setting, bytes] = {}

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        """Parameters, and MACs for one picture."""
        pictures = torch.zeros(1, 3, *size)
        return count_parameters(self.model), count_macs(lambda: self.model(pictures))

    def optimised(self) -> nn.Module:
        return fuse_in_place(copy.deepcopy(self.model))

    def plain(self) -> nn.Module:
        model = copy.deepcopy(self.model)
        for backbone in backbones_in(model):
            backbone.memory_format = torch.contiguous_format
        return model

    def inference(self, runtime: str, setting: Setting) -> Call:
        pictures = setting.pictures().to(setting.dtype)
        if runtime in _SESSIONS:
            if setting not in self._graphs:
                self._graphs = {setting: to_onnx(self.optimised(), pictures)}
            session, pixels = _SESSIONS[runtime](self._graphs[setting]), pictures.numpy()
            return lambda: session(pixels)
        if runtime == "plain":
            model = self.plain().to(setting.device, setting.dtype)
        else:
            model, pictures = self._fastest_form(runtime, pictures)
        forward: Forward = model
        if runtime.startswith("compile"):
            forward = _compiled(model, pictures, runtime == "compile-graphs")
        call = torch.no_grad()(lambda: forward(pictures))
        return _captured(call) if runtime == "cuda-graphs" else call

    def _fastest_form(self, runtime: str, pictures: Tensor) -> tuple[nn.Module, Tensor]:
        return self.optimised().to(pictures), pictures.contiguous(memory_format=torch.channels_last)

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
        pictures = setting.pictures().contiguous(memory_format=_training_layout(runtime))
        return lambda: torch.stack([each.float().square().mean() for each in model(pictures)]).sum()


class Peer(Backbone):
    """One of timm's: reparameterised, with its norms folded, in the fastest form that we find."""

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        return Backbone(self.name, peers.reparameterised(self.model)).counts(size)

    def _example(self) -> Tensor:
        cfg: Any = self.model.pretrained_cfg
        return torch.randn(1, *(cfg["input_size"] if cfg["fixed_input_size"] else (3, 64, 64)))

    def optimised(self) -> nn.Module:
        return peers.with_norms_folded(peers.reparameterised(self.model), self._example())

    @torch.no_grad()
    def _fastest_form(self, runtime: str, pictures: Tensor) -> tuple[nn.Module, Tensor]:
        models = [self.optimised()]
        if runtime == "eager" and pictures.is_cpu:
            models.append(peers.with_fused_convs(models[0], self._example()))
        forms = [
            (
                copy.deepcopy(model).to(pictures).to(memory_format=layout),
                pictures.contiguous(memory_format=layout),
            )
            for model in models
            for layout in _LAYOUTS
        ]
        calls = {place: partial(model, given) for place, (model, given) in enumerate(forms)}
        times, errors = interleaved(calls, pictures.device, _ROUNDS_TO_CHOOSE)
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
    """A config's model, from decoded pictures of the given size to its predictions."""

    def __init__(
        self, config: str, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None
    ) -> None:
        trained = load_trained(config, checkpoint, cfg_options)
        super().__init__(Path(config).name.removesuffix(".py"), trained.model)
        self.scope = trained.cfg.get("default_scope")
        if (make_sample := task_of(trained.cfg).synthetic_sample) is None:
            raise ConfigError(f"{config} is no detector, segmentor or classifier.")
        self.make_sample, self.task = make_sample, task_of(trained.cfg)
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
        if runtime != "plain":
            self.task.quicken_training(model)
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


def build_contender(
    name: str, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None
) -> Backbone:
    if name in BACKBONES:
        family, arch = BACKBONES[name]
        return Backbone(name, family(arch))
    if names_config(name):
        return WholeModel(name, checkpoint, cfg_options)
    if is_timm_name(name):
        return Peer(name, peers.build_peer(name.removeprefix("timm/")))
    raise ConfigError(
        f"{name} is not a config, a timm model, or one of our backbones: {', '.join(BACKBONES)}."
    )


def _compiled(model: nn.Module, pictures: Tensor, with_graphs: bool) -> Forward:
    import torch._inductor.config

    allow_many_graphs()
    compiled = torch.compile(model, dynamic=False, mode="reduce-overhead" if with_graphs else None)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        compiled(pictures)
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
