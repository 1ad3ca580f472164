"""The config that a checkpoint holds: read as data, cut down to what predicts, and vetted.

Registered classes are not enough. Some evaluate a string, or read the file that one names. So the
text is never run, each type must be a network part or a resizing, and all other text a plain word.
"""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry

from ..checkpoint.reading import Checkpoint
from ..data.transforms import step_name
from ..engine.config import ConfigSource, load_config
from ..engine.datasets import leaf_datasets
from ..errors import CheckpointError, ConfigError
from ..extras import require
from ..fileio import PathLike
from ..tasks import task_of

_SCOPES = ("mmdet", "mmseg", "mmpretrain")
_LONGEST_TEXT = 2**22
_WORD = re.compile(r"[\w+-]*", re.ASCII)
_FOR_TRAINING = ("init_cfg", "pretrained", "class_weight", "batch_augments")
# Looked up by mmcv, not in a registry.
_OPS = ("nms", "soft_nms", "RoIAlign", "RoIPool")
_SOURCES = re.compile(
    r"mmscformer\.|torch\.nn\.|mmcv\.(cnn|ops)\.|mmengine\.utils\.dl_utils\."  # Has SyncBN.
    r"|mmdet\.models\.(detectors|backbones|necks|\w+_heads|layers|losses|task_modules|data_prep)"
    r"|mmseg\.models\.(segmentors|backbones|necks|decode_heads|losses|utils|data_preprocessor)"
    r"|mmpretrain\.models\.(classifiers\.image|backbones|necks|heads|losses|utils\.data_prep)"
)
_WRAPPERS = re.compile(r"timm|d2_wrapper|vpd|kd_one_stage|\.lad$")  # They load other models.
_STEPS = re.compile(
    r"LoadImageFromFile|(Centred|FixScale|FixShape)?Resize(Edge|ToMultiple|ShortestEdge)?"
    r"|(EfficientNet)?CenterCrop|Pad|Pack(Det|Seg)?Inputs"
)


def config_and_weights(
    config: ConfigSource | None, checkpoint: PathLike, cfg_options: Mapping[str, Any] | None
) -> tuple[Config, Checkpoint]:
    """Without a ``config``, the checkpoint's own."""
    if config is not None:
        return load_config(config, cfg_options), Checkpoint.read(checkpoint)
    weights = Checkpoint.read(checkpoint)
    return load_config(config_of(weights), cfg_options), weights


def config_of(checkpoint: Checkpoint) -> Config:
    text = checkpoint.meta.get("cfg")
    try:
        if not isinstance(text, str) or len(text) > _LONGEST_TEXT:
            raise ConfigError("it holds no config")
        return Config(for_predicting(_parsed(text)))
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
            "trained with before it, if you trust that file."
        ) from error


def as_text(settings: Mapping[str, Any]) -> str:
    return "".join(f"{name} = {value!r}\n" for name, value in settings.items())


def for_predicting(cfg: Mapping[str, Any]) -> dict[str, Any]:
    """In plain types, and with no paths. Raises ConfigError for what one file may not ask for."""
    scope = cfg.get("default_scope")
    dataset = next(leaf_datasets(cfg.get("test_dataloader") or cfg.get("val_dataloader")), None)
    if scope not in _SCOPES or not cfg.get("model") or not dataset:
        raise ConfigError("its config has no detector, segmentor or classifier with test data")
    require(f"{scope}.models")
    task_of(Config(dict(default_scope=scope)))  # Registers our parts.
    steps = [_step(each) for each in dataset["pipeline"] if not _loads_labels(each)]
    reading = {"white": int(dataset["white"])} if "white" in dataset else {}
    parts = {name: cfg[name] for name in ("model", "data_preprocessor") if cfg.get(name)}
    if parts["model"].get("type") == "HardDistilledClassifier":  # Only training asks its teacher.
        student = {k: v for k, v in parts["model"].items() if not k.startswith("teacher")}
        parts["model"] = student | {"type": "ImageClassifier"}
    return {
        "default_scope": scope,
        **{name: _vetted(part, name, scope) for name, part in parts.items()},
        "test_dataloader": {"dataset": {"type": None, "pipeline": steps, **reading}},
    }


def _loads_labels(step: object) -> bool:
    return step_name(step).startswith("Load") and step_name(step).endswith("Annotations")


def _step(step: Mapping[str, Any]) -> dict[str, Any]:
    if not _STEPS.fullmatch(name := step_name(step)):
        raise ConfigError(f"its test pipeline has {name!r:.80}, which is no plain resizing")
    given = {k: v for k, v in step.items() if k not in ("type", "_scope_", "backend_args")}
    return {"type": name, **_vetted(given, "its pipeline", None)}


def _vetted(node: Any, place: str, scope: str | None) -> Any:
    if isinstance(node, Mapping):
        kept: dict[str, Any] = {}
        for key, value in node.items():
            where = f"{place}.{_vetted(key, place, scope)}"
            if key == "type":
                kept[key] = _known_type(value, where, scope)
            elif key == "_scope_" and value not in (None, *_SCOPES):
                raise ConfigError(f"{where} names the package {value!r:.80}")
            elif key == "train_cfg":
                kept[key] = None  # Some models must be given one.
            elif key not in _FOR_TRAINING:
                kept[key] = _vetted(value, where, scope)
        return kept
    if isinstance(node, list | tuple):
        items = [_vetted(each, place, scope) for each in node]
        return tuple(items) if isinstance(node, tuple) else items
    is_word = isinstance(node, str) and _WORD.fullmatch(node)
    if not (is_word or node is None or isinstance(node, int | float)):
        raise ConfigError(f"{place} is {node!r:.80}, which may be a path or code")
    return node


def _known_type(kind: object, place: str, scope: str | None) -> str:
    if scope and isinstance(kind, str):
        if kind in _OPS:
            return kind
        package, _, name = kind.rpartition(".")
        if (package := package or scope) in _SCOPES:
            require(f"{package}.models")
            registries = require(f"{package}.registry")
            registry: Registry | None
            for registry in (registries.MODELS, getattr(registries, "TASK_UTILS", None)):
                # Not get(), which imports any name that it does not know.
                while registry is not None and name not in registry.module_dict:
                    registry = registry.parent
                source = registry.module_dict[name].__module__ if registry is not None else ""
                if _SOURCES.match(source) and not _WRAPPERS.search(source):
                    return kind
    raise ConfigError(f"{place} is {kind!r:.80}, which is not among the toolboxes' network parts")


def _parsed(text: str) -> dict[str, Any]:
    settings = {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                with suppress(ValueError):  # If it is needed, it will be missed.
                    settings[name] = _value(value)
    return settings


def _value(node: ast.expr) -> Any:
    """A literal, or mmengine's ``dict(...)`` of them."""
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            return {each.arg: _value(each.value) for each in keywords}
        case ast.Call(func=ast.Name(id="dict"), args=[inner], keywords=[]):
            return _value(inner)
        case ast.Dict(keys=keys, values=values):
            return {k and _value(k): _value(v) for k, v in zip(keys, values, strict=True)}
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.Name(id="inf" | "nan" as name):
            return float(name)
    return ast.literal_eval(node)
