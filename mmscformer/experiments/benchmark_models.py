"""Prepares models for the benchmark: our backbones, timm's, and whole models from configs."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.model import BaseModel
from mmengine.registry import DefaultScope
from torch import Tensor, nn

from ..backbones.fuse import fold_following_norm, fold_preceding_norm, fuse_in_place
from ..backbones.registered import BACKBONES, backbones_in
from ..backbones.scformer import TRAINS_IN_CHANNELS_LAST
from ..checkpoint.load_timm import is_timm_name
from ..engine.compile import allow_many_graphs, compile_backbones
from ..errors import ConfigError
from ..extras import require
from ..fileio import PathLike
from ..inference.measure import Call, count_macs, count_parameters, time_interleaved
from ..inference.onnx_export import onnxruntime_session, openvino_session, to_onnx
from ..inference.opening import OpenedModel, is_config, is_timm_model, open_model
from ..tasks import PredictionTask, task_of

Forward = Callable[..., Any]
_SESSIONS = {"onnxruntime": onnxruntime_session, "openvino": openvino_session}
_LAYOUTS = (torch.channels_last, torch.contiguous_format)
_LAYOUT_TIMING_ROUNDS = 3
# The input size at which the paper benchmarks each variant, and the models it is compared with.
PAPER_PEERS = {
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
        if self.dtype == torch.float32:  # torch 2.1 rejects a float32 autocast, even if disabled.
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype)


class TimedBackbone:
    """One of our backbones, timed from images to its four feature maps."""

    def __init__(self, name: str, model: nn.Module) -> None:
        self.name, self.model = name, model
        model.eval()
        self._onnx_graphs: dict[Setting, bytes] = {}

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the number of parameters, and the MACs for one image."""
        images = torch.zeros(1, 3, *size)
        return count_parameters(self.model), count_macs(lambda: self.model(images))

    def optimised(self) -> nn.Module:
        return fuse_in_place(copy.deepcopy(self.model))

    def plain(self) -> nn.Module:
        """Return an unfused copy that uses the contiguous memory format."""
        model = copy.deepcopy(self.model)
        for backbone in backbones_in(model):
            backbone.memory_format = torch.contiguous_format
        return model

    def onnx_graph(self, setting: Setting) -> bytes:
        if setting not in self._onnx_graphs:
            self._onnx_graphs = {setting: to_onnx(self.optimised(), setting.images())}
        return self._onnx_graphs[setting]

    def inference(self, runtime: str, setting: Setting) -> Call:
        images = setting.images().to(setting.dtype)
        if runtime in _SESSIONS:
            session, pixels = _SESSIONS[runtime](self.onnx_graph(setting)), images.numpy()
            return lambda: session(pixels)
        if runtime == "plain":
            model = self.plain().to(setting.device, setting.dtype)
        else:
            model, images = self._fastest_form(runtime, images)
        forward: Forward = model
        if runtime.startswith("compile"):
            forward = _compiled(model, images, runtime == "compile-graphs")
        call = torch.no_grad()(lambda: forward(images))
        return _capture_cuda_graph(call) if runtime == "cuda-graphs" else call

    def _fastest_form(self, runtime: str, images: Tensor) -> tuple[nn.Module, Tensor]:
        return self.optimised().to(images), images.contiguous(memory_format=torch.channels_last)

    def training(self, runtime: str, setting: Setting, with_cp: bool) -> Call:
        """Return a call that runs the forward pass, the backward pass and an AdamW step."""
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
        images = setting.images()
        return lambda: torch.stack([x.float().square().mean() for x in model(images)]).sum()


class TimedPeer(TimedBackbone):
    """A timm backbone, timed reparameterised, with folded norms and in its faster memory format."""

    def counts(self, size: tuple[int, int]) -> tuple[int, int]:
        return TimedBackbone(self.name, reparameterised(self.model)).counts(size)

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
        calls = {index: partial(model, x) for index, (model, x) in enumerate(forms)}
        times, errors = time_interleaved(calls, images.device, _LAYOUT_TIMING_ROUNDS)
        if not times:
            raise errors[0]
        return forms[min(times, key=times.__getitem__)]

    def _for_training(self, model: nn.Module, runtime: str, with_cp: bool) -> Forward:
        model.to(memory_format=_training_layout(runtime))
        # In channels-last, the gradient of a strided 1x1 conv of 3 channels, as in FastViT's stem,
        # crashes oneDNN. So the image and the convs that read it stay in NCHW.
        for conv in model.modules():
            if isinstance(conv, nn.Conv2d) and conv.in_channels == 3:
                conv.weight.data = conv.weight.data.clone(memory_format=torch.contiguous_format)
        # The first match is the whole model. Flagging its stages instead checkpoints each block,
        # as in our backbones. A ResNet's stages have no flag, so it checkpoints whole layers.
        stages: list[Any] = [
            module for module in model.modules() if hasattr(module, "grad_checkpointing")
        ]
        for stage in stages[1:] or stages:
            stage.grad_checkpointing = with_cp
        return torch.compile(model, dynamic=False) if runtime == "compile" else model


class TimedWholeModel(TimedBackbone):
    """A config's whole model, timed from decoded images to predictions."""

    def __init__(self, opened: OpenedModel) -> None:
        trained = opened.load()
        super().__init__(opened.name, trained.model)
        self.scope = trained.cfg.get("default_scope")
        task = task_of(trained.cfg)
        if not isinstance(task, PredictionTask):
            raise ConfigError(f"{opened.name} is not a detector, segmentor or classifier.")
        self.make_sample = task.dummy_sample
        if opened.weights is None:  # Random weights detect nothing, so the mask head would not run.
            for name, parameter in self.model.named_parameters():
                if name.endswith("fc_cls.bias"):
                    parameter.data[0] += 3

    def _batch(self, size: tuple[int, int], count: int) -> Callable[[], dict[str, object]]:
        sample = self.make_sample(*size)
        sample.set_metainfo(dict(img_shape=size, ori_shape=size, scale_factor=(1.0, 1.0)))
        pixels = torch.randint(0, 256, (3, *size), dtype=torch.uint8)
        batch = pseudo_collate([{"inputs": pixels, "data_samples": sample}] * count)
        return lambda: {**batch, "data_samples": [s.clone() for s in batch["data_samples"]]}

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
        model: BaseModel = self.plain() if runtime == "plain" else self.optimised()
        model.to(setting.device)
        if runtime == "compile":
            compile_backbones(model, dynamic=False)
        batch = self._batch(setting.size, setting.batch)

        def call() -> object:
            with torch.no_grad(), setting.autocast():
                return model.test_step(batch())

        return call

    def _loss(self, model: BaseModel, runtime: str, setting: Setting) -> Callable[[], Tensor]:
        batch = self._batch(setting.size, setting.batch)
        if getattr(model.data_preprocessor, "size", None):  # mmseg's crop size.
            model.data_preprocessor.size = setting.size

        def loss() -> Tensor:
            with self._scoped():
                losses = model(**model.data_preprocessor(batch(), True), mode="loss")
            return model.parse_losses(losses)[0]

        return loss


def _training_layout(runtime: str) -> torch.memory_format:
    is_channels_last = runtime != "plain" and TRAINS_IN_CHANNELS_LAST
    return torch.channels_last if is_channels_last else torch.contiguous_format


def build_timed_model(
    name: str, checkpoint: PathLike | None, cfg_options: Mapping[str, Any] | None
) -> TimedBackbone:
    if name in BACKBONES:
        family, arch = BACKBONES[name]
        return TimedBackbone(name, family(arch))
    if not is_timm_model(name):
        weights = checkpoint if is_config(name) else None
        return TimedWholeModel(open_model(name, weights, cfg_options))
    if is_timm_name(name):
        return TimedPeer(name, build_peer(name.removeprefix("timm/")))
    raise ConfigError(
        f"{name} is no config, checkpoint or timm model, and none of {', '.join(BACKBONES)}."
    )


def _compiled(model: nn.Module, images: Tensor, with_graphs: bool) -> Forward:
    import torch._inductor.config

    allow_many_graphs()
    compiled = torch.compile(model, dynamic=False, mode="reduce-overhead" if with_graphs else None)
    with torch._inductor.config.patch(freezing=True), torch.no_grad():
        compiled(images)
    return compiled


def _capture_cuda_graph(call: Call) -> Call:
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            call()
    torch.cuda.current_stream().wait_stream(warm_up)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()
    # The graph uses the memory of the call's inputs and of its outputs, so both must stay alive.
    return lambda _alive=(call, outputs): graph.replay()  # type: ignore[misc]


def build_peer(name: str) -> nn.Module:
    """Build a timm model without its head, with random weights."""
    try:
        return require("timm").create_model(name, features_only=True)
    except RuntimeError as error:
        raise ConfigError(f"timm cannot build {name} as a backbone: {error}") from error


def reparameterised(model: nn.Module) -> nn.Module:
    """Return a copy with its training-time branches merged."""
    return require("timm.utils").reparameterize_model(model.eval()).eval()


@torch.no_grad()
def with_norms_folded(model: nn.Module, example: Tensor) -> nn.Module:
    """Return a copy with each BatchNorm after a conv, or before a 1x1 conv, folded into that conv.

    Adjacent layers are found by tracing one call with hooks. If folding changes the output,
    ``model`` itself is returned.
    """
    folded = copy.deepcopy(model)
    done = set()
    for first, second in _adjacent_layers(folded, example, (nn.Conv2d, nn.BatchNorm2d)):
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
    return folded if _outputs_match(folded, model, example) else model


def _replace(model: nn.Module, old: nn.Module, new: nn.Module) -> None:
    path = next(name for name, module in model.named_modules() if module is old)
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, new)


def _outputs_match(changed: nn.Module, model: nn.Module, example: Tensor) -> bool:
    pairs = zip(changed(example), model(example), strict=True)
    return all((a - b).norm() <= 1e-3 * b.norm() for a, b in pairs)


def _is_pointwise(layer: nn.Module) -> bool:
    return type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.groups == 1


def _adjacent_layers(
    model: nn.Module, example: Tensor, types: tuple[type, ...]
) -> list[tuple[Any, Any]]:
    """Return the pairs of layers of these types where only the second reads the first's output."""
    # Keeping the tensor keeps its id unique. Its version reveals a residual added in place.
    producers: dict[int, tuple[nn.Module, Tensor, int]] = {}
    consumers: dict[nn.Module, list[nn.Module]] = {}

    def record_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        producer, _, version = producers.get(id(inputs[0]), (None, None, None))
        if producer and version == inputs[0]._version:
            consumers.setdefault(producer, []).append(module)

    def record_output(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        producers[id(output)] = module, output, output._version

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, types):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
                hooks.enter_context(layer.register_forward_hook(record_output))
        model(example)
    return [(producer, layers[0]) for producer, layers in consumers.items() if len(layers) == 1]
