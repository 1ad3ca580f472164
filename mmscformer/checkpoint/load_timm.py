"""Loads timm models, as teachers for distillation and as baselines for comparison."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, ConfigError
from ..extras import require
from ..fileio import PathLike, expand_home
from ..remote import timm_weights_in
from .reading import Checkpoint

_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir")  # They could name other files.


def is_timm_name(name: str) -> bool:
    return bool(require("timm").is_model(name.removeprefix("timm/")))


def load_timm_model(source: PathLike, **options: Any) -> Any:
    """Return a trained timm model in eval mode, without gradients for its weights.

    Args:
        source: A timm name (``resnet18.a1_in1k``), a hub repository (``owner/repo``), a folder
            downloaded from one, a file in such a folder, or ``NAME=FILE`` for any other file.
        options: Passed to ``timm.create_model``.
    """
    timm = require("timm")
    text = expand_home(str(source))
    name, overlay = _resolve(text)
    model_args = overlay.pop("model_args", {})
    if "num_classes" in overlay:
        model_args["num_classes"] = overlay["num_classes"]
    options = {**model_args, **options}
    try:
        # Building draws random numbers, and a resumed run builds its teacher at a different step.
        with torch.random.fork_rng(devices=[]):
            if overlay and options.get("features_only"):
                # features_only loads non-strictly, so check the file against the whole model first.
                timm.create_model(name, True, pretrained_cfg_overlay=overlay, **model_args)
            model = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # timm passes on whatever its HTTP client raises.
        remedy = (
            f"Check that the file holds timm's {name}."
            if overlay
            else "Check the name and the connection, or give a local file as NAME=FILE."
        )
        raise CheckpointError(
            f"timm could not load {text}: {str(error)[:400].strip()}\n{remedy}"
        ) from error
    return model.eval().requires_grad_(False)


def _resolve(text: str) -> tuple[str, dict[str, Any]]:
    """Return timm's name for the model, and for a local file its ``pretrained_cfg_overlay``."""
    if Path(text).exists():
        return _from_file(Path(text), None)
    name, has_file, file = text.partition("=")
    if has_file and is_timm_name(name):
        return _from_file(Path(expand_home(file)), name.removeprefix("timm/"))
    if is_timm_name(text):
        return text.removeprefix("timm/"), {}
    looks_like_file = Path(text).suffix in (".pth", ".pt", ".bin", ".safetensors", ".py")
    if text.count("/") == 1 and not text.startswith((".", "/", "~")) and not looks_like_file:
        return f"hf-hub:{text.removeprefix('hf-hub:')}", {}
    raise ConfigError(
        f"{text} is neither a file nor a timm model. Give a name such as resnet18.a1_in1k, a "
        "folder downloaded from the hub, or NAME=FILE."
    )


def _from_file(path: Path, name: str | None) -> tuple[str, dict[str, Any]]:
    path = timm_weights_in(path)
    state = Checkpoint.read(path).state
    overlay: dict[str, Any] = {}
    if name is None:
        try:
            hub_config = json.loads(path.with_name("config.json").read_bytes())
            name = hub_config["architecture"]
            cfg = hub_config.get("pretrained_cfg", hub_config)
            overlay = {key: cfg[key] for key in ("mean", "std", "input_size") if key in cfg}
            overlay["model_args"] = {
                key: value
                for key, value in dict(hub_config.get("model_args") or {}).items()
                if not key.startswith(_LOADING_ARGUMENTS)
            }
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"Cannot tell which timm model {path} holds: there is no timm config.json next to "
                f"it. Write it as NAME=FILE, such as resnet18={path}."
            ) from error
    if is_timm_name(name):
        default_cfg = require("timm").models.get_pretrained_cfg(name.partition(".")[0])
        head = state.get(f"{getattr(default_cfg, 'classifier', None)}.weight")
        if head is not None:
            overlay["num_classes"] = len(head)
    return name, {**overlay, "state_dict": state, "custom_load": False}


class Normalised(nn.Module):
    """Wraps a model with its input normalisation, so that it takes RGB values from 0 to 1."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        model: nn.Module,
        mean: Tensor | Sequence[float],
        std: Tensor | Sequence[float],
        bgr: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self.bgr = bgr
        for name, values in (("mean", mean), ("std", std)):
            buffer = torch.as_tensor(values).float().view(1, -1, 1, 1)
            self.register_buffer(name, buffer, persistent=False)
        self.training = model.training

    @classmethod
    def from_timm(cls, model: Any) -> "Normalised":
        return cls(model, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])

    def forward(self, pixels: Tensor) -> Any:
        try:
            return self.model(((pixels.flip(1) if self.bgr else pixels) - self.mean) / self.std)
        except (AssertionError, RuntimeError) as error:
            cfg = getattr(self.model, "pretrained_cfg", {})
            if not cfg.get("fixed_input_size") or pixels.shape[1:] == tuple(cfg["input_size"]):
                raise
            raise ConfigError(
                f"timm's {cfg['architecture']} takes only images of {cfg['input_size'][1:]}, not "
                f"{tuple(pixels.shape[2:])}. Change the size, or choose another model."
            ) from error


class Teacher:
    """A frozen timm model, called on RGB values from 0 to 1.

    It is not an ``nn.Module``, so it stays out of checkpoints, optimisers, the EMA and ``train()``.
    It loads on first use, so testing a student needs no teacher.
    """

    def __init__(self, source: PathLike, **options: Any) -> None:
        self.source = str(source)
        self._options = options
        self._network: Normalised | None = None
        self._device: torch.device | None = None

    @property
    def network(self) -> Normalised:
        if self._network is None:
            self._network = Normalised.from_timm(load_timm_model(self.source, **self._options))
        return self._network

    @torch.no_grad()
    def __call__(self, pixels: Tensor) -> Any:
        if self._device != pixels.device:
            self._device = pixels.device
            self.network.to(pixels.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self.network(pixels.contiguous(memory_format=torch.channels_last))

    def __deepcopy__(self, memo: object) -> "Teacher":
        return self
