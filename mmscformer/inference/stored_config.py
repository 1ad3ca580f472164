"""Safely reads the config stored in a checkpoint, and reduces it to what prediction needs.

Allowing every registered class would be unsafe, because some evaluate a string or read a file that
the config names. So the config is parsed and never executed, every type must be a network layer or
a resizing transform, and every other string must be a plain word.
"""

import ast
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry

from ..checkpoint.reading import Checkpoint
from ..data.transforms import step_name
from ..engine.config_keys import ConfigKey
from ..engine.datasets import leaf_datasets
from ..errors import CheckpointError, ConfigError
from ..extras import require
from ..tasks import task_of
from .tiling import MIN_TILE_SIZE

_SCOPES = ("mmdet", "mmseg", "mmpretrain")
_MAX_CONFIG_LENGTH = 2**22
_PLAIN_WORD = re.compile(r"[\w+-]*", re.ASCII)
_TRAINING_KEYS = ("init_cfg", "pretrained", "batch_augments")
# Settings that cost memory or time without adding weights, which ``limited_to`` counts.
_LIMITS = {
    **dict.fromkeys(["scale", "size", "crop_size", "width", "height"], 16_384),
    **dict.fromkeys(["size_divisor", "pad_size_divisor", "scales_per_octave"], 1024),
    **dict.fromkeys(["output_size", "scale_factor", "sampling_ratio", "num_outs"], 128),
    **dict.fromkeys(["depths", "num_convs", "num_stages", "num_layers", "num_blocks"], 1024),
}
# Looked up by mmcv, or by FPG and Cascade RPN themselves, and not in a registry.
_UNREGISTERED_TYPES = (
    *("nms", "soft_nms", "RoIAlign", "RoIPool", "SimpleRoIAlign"),
    *("conv", "interpolation_conv", "last_conv", "dilation", "offset"),
)
_ALLOWED_MODULES = re.compile(
    r"mmscformer\.|torch\.nn\.|mmcv\.(cnn|ops)\.|mmengine\.utils\.dl_utils\."  # Has SyncBN.
    r"|mmdet\.models\.(detectors|backbones|necks|\w+_heads|layers|losses|task_modules|data_prep)"
    r"|mmseg\.models\.(segmentors|backbones|necks|decode_heads|losses|utils|data_preprocessor)"
    r"|mmpretrain\.models\.(classifiers\.image|backbones|necks|heads|losses|utils\.data_prep)"
)
_WRAPPER_MODULES = re.compile(r"timm|d2_wrapper|vpd|kd_one_stage|\.lad$")  # They load other models.
_ALLOWED_TRANSFORMS = re.compile(
    r"LoadImageFromFile|(Centred|FixScale|FixShape)?Resize(Edge|ToMultiple|ShortestEdge)?"
    r"|(EfficientNet)?CenterCrop|Pad|Pack(Det|Seg)?Inputs"
)


def stored_config(checkpoint: Checkpoint) -> Config:
    """Return the config in a checkpoint, as far as prediction needs it. Refuse an unsafe one."""
    text = checkpoint.meta.get("cfg")
    try:
        if not isinstance(text, str) or len(text) > _MAX_CONFIG_LENGTH:
            raise ConfigError("it holds no config")
        return Config(prediction_config(_parse_config(text)))
    except (
        ConfigError,
        SyntaxError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        MemoryError,
    ) as error:
        reason = error if isinstance(error, ConfigError) else f"its config is malformed ({error})"
        raise CheckpointError(
            f"{checkpoint.name} cannot be used alone: {reason}. Give the config that it was "
            "trained with as the first argument, if you trust that file."
        ) from error


def stored_model(checkpoint: Checkpoint) -> Mapping[str, Any] | None:
    """Return the model's settings in a checkpoint, or None if it has none that are safe."""
    with suppress(CheckpointError, ImportError):
        return stored_config(checkpoint).to_dict()["model"]
    return None


def as_text(settings: Mapping[str, Any]) -> str:
    return "".join(f"{name} = {value!r}\n" for name, value in settings.items())


def prediction_config(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that prediction needs, in plain types and without paths.

    Raises:
        ConfigError: The config has something that a stored config is not allowed to have.
    """
    scope = cfg.get("default_scope")
    dataset = next(leaf_datasets(cfg.get("test_dataloader") or cfg.get("val_dataloader")), None)
    if scope not in _SCOPES or not cfg.get("model") or not dataset:
        raise ConfigError("its config has no detector, segmentor or classifier with test data")
    require(f"{scope}.models")
    task_of(Config(dict(default_scope=scope)))  # Importing the task registers its classes.
    steps = [_sanitize_transform(step) for step in dataset["pipeline"] if not _loads_labels(step)]
    reading: dict[str, int] = {}
    if "white" in dataset:
        reading["white"] = int(dataset["white"])
    if dataset.get("ignore_exif"):
        reading["ignore_exif"] = True
    parts = {name: cfg[name] for name in ("model", "data_preprocessor") if cfg.get(name)}
    if parts["model"].get("type") == "HardDistilledClassifier":  # Only training uses a teacher.
        student = {k: v for k, v in parts["model"].items() if not k.startswith("teacher")}
        parts["model"] = student | {"type": "ImageClassifier"}
    return {
        "default_scope": scope,
        **({"tile": trained_tile(cfg)} if trained_tile(cfg) else {}),
        **{name: _sanitize(part, name, scope) for name, part in parts.items()},
        "test_dataloader": {"dataset": {"type": None, "pipeline": steps, **reading}},
    }


def trained_tile(cfg: Mapping[str, Any]) -> int:
    """Return the config's ``tile``: the size of the training images, if they are tiles. Else 0."""
    tile = ConfigKey.TILE.get(cfg) or 0
    if tile and (type(tile) is not int or tile < MIN_TILE_SIZE):
        raise ConfigError(f"tile must be 0, or {MIN_TILE_SIZE} pixels or more, not {tile!r:.80}")
    if tile and cfg.get("default_scope") == "mmpretrain":
        raise ConfigError("tile is for detectors and segmentors. A classifier sees the whole image")
    return tile


def _loads_labels(step: object) -> bool:
    return step_name(step).startswith("Load") and step_name(step).endswith("Annotations")


def _sanitize_transform(step: Mapping[str, Any]) -> dict[str, Any]:
    name = step_name(step)
    if not _ALLOWED_TRANSFORMS.fullmatch(name):
        raise ConfigError(f"its test pipeline has {name!r:.80}, which is not plain resizing")
    arguments = {k: v for k, v in step.items() if k not in ("type", "_scope_", "backend_args")}
    return {"type": name, **_sanitize(arguments, "its pipeline", None)}


def _sanitize(node: Any, location: str, scope: str | None) -> Any:
    """Copy a config node without its training settings. Raise ConfigError if it is unsafe."""
    if isinstance(node, Mapping):
        kept: dict[str, Any] = {}
        for key, value in node.items():
            where = f"{location}.{_sanitize(key, location, scope)}"
            if key == "type":
                kept[key] = _check_type(value, where, scope)
            elif key == "_scope_" and value not in (None, *_SCOPES):
                raise ConfigError(f"{where} names the package {value!r:.80}")
            elif key in ("train_cfg", "sampler"):
                kept[key] = None  # Only training reads them, but some models require the argument.
            elif key == "class_weight" and isinstance(value, str):
                kept[key] = None  # It names a file. Mask2Former's head needs its list of numbers.
            elif key not in _TRAINING_KEYS:
                kept[key] = _sanitize(value, where, scope)
                _check_limit(key, kept[key], where, bool(node.get("keep_ratio")))
        return kept
    if isinstance(node, list | tuple):
        items = [_sanitize(item, location, scope) for item in node]
        return tuple(items) if isinstance(node, tuple) else items
    is_word = isinstance(node, str) and _PLAIN_WORD.fullmatch(node)
    if not (is_word or node is None or isinstance(node, int | float)):
        raise ConfigError(f"{location} is {node!r:.80}, which may be a path or code")
    return node


def _check_limit(key: str, value: object, location: str, keeps_ratio: bool) -> None:
    items = value if isinstance(value, list | tuple) else [value]
    numbers = [item for item in items if isinstance(item, int | float)]
    # Where the aspect ratio is kept, the shorter side limits the longer one.
    extreme = min if keeps_ratio else max
    if numbers and extreme(numbers) > _LIMITS.get(key, math.inf):
        raise ConfigError(f"{location} is {value!r:.80}, and the limit is {_LIMITS[key]:,}")


def _check_type(kind: object, location: str, scope: str | None) -> str:
    if scope and isinstance(kind, str):
        if kind in _UNREGISTERED_TYPES:
            return kind
        package, _, name = kind.rpartition(".")
        package = package or scope
        if package in _SCOPES:
            require(f"{package}.models")
            registries = require(f"{package}.registry")
            registry: Registry | None
            for registry in (registries.MODELS, getattr(registries, "TASK_UTILS", None)):
                # Avoid Registry.get(), which tries to import any name that it does not know.
                while registry is not None and name not in registry.module_dict:
                    registry = registry.parent
                source = registry.module_dict[name].__module__ if registry is not None else ""
                if _ALLOWED_MODULES.match(source) and not _WRAPPER_MODULES.search(source):
                    return kind
    raise ConfigError(f"{location} is {kind!r:.80}, which is not an allowed network layer")


def _parse_config(text: str) -> dict[str, Any]:
    settings = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                with suppress(ValueError):  # Skip non-literals. A needed one fails later.
                    settings[name] = _parse_literal(value)
    return settings


def _parse_literal(node: ast.expr) -> Any:
    """Parse a literal. It may contain ``dict(...)`` calls, as mmengine writes them."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {keyword.arg: _parse_literal(keyword.value) for keyword in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[inner], keywords=[]):
            return _parse_literal(inner)
        case ast.Dict(keys=keys, values=values):
            return {
                k and _parse_literal(k): _parse_literal(v)
                for k, v in zip(keys, values, strict=True)
            }
        case ast.List(elts=items):
            return list(map(_parse_literal, items))
        case ast.Tuple(elts=items):
            return tuple(map(_parse_literal, items))
        case ast.Name(id="inf" | "nan" as name):
            return float(name)
    return ast.literal_eval(node)
