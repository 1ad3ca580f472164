"""Applies ``--cfg-options``, refusing any key that would have no effect."""

import copy
import difflib
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmengine import registry as root_registries
from mmengine.config import Config, ConfigDict
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from ..backbones.iformer import IFormerArch
from ..backbones.scformer import SCFormerArch
from ..errors import ConfigError
from .config_keys import ConfigKey

_DELETE = "_delete_"
_REGISTRIES = (
    "MODELS HOOKS LOOPS OPTIMIZERS OPTIM_WRAPPERS PARAM_SCHEDULERS DATASETS TRANSFORMS METRICS "
    "DATA_SAMPLERS TASK_UTILS VISUALIZERS VISBACKENDS LOG_PROCESSORS WEIGHT_INITIALIZERS "
    "MODEL_WRAPPERS EVALUATOR"
)
_DEFAULT_TYPES = {
    "optim_wrapper": ["OptimWrapper"],
    "log_processor": ["LogProcessor"],
    "val_cfg": ["ValLoop"],
    "model_wrapper_cfg": ["MMDistributedDataParallel"],
}
_TOP_LEVEL_DEFAULT_TYPES = {
    "train_cfg": ["EpochBasedTrainLoop", "IterBasedTrainLoop"],
    "test_cfg": ["TestLoop"],
}
# Classes whose **kwargs go to another class than their parent.
_FORWARDS_TO = {"EMAHook": "ExponentialMovingAverage", "RandomResize": "Resize"}


def apply_options(cfg: Config, options: Mapping[str, Any]) -> None:
    """Set dotted keys in ``cfg``. A key that starts with ``+`` is set unchecked."""
    options = dict(_flatten(options))
    if not options:
        return
    before = dict(copy.deepcopy(cfg).items())
    # Deletions go first, so that they do not remove the new values.
    for key in sorted(options, key=lambda key: not key.endswith(_DELETE)):
        _assign(cfg, key.removeprefix("+").split("."), options[key], key)
    after = dict(cfg.items())
    for key in options:
        if not key.startswith("+"):
            _check(key, before, after, cfg.get("default_scope"))


def _flatten(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield one dotted option per key of a dict value, since dicts are merged, as in mmengine."""
    for key, value in options.items():
        is_mergeable = isinstance(value, Mapping) and all(
            isinstance(name, str) and name.isidentifier() for name in value
        )
        if is_mergeable and value:
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _assign(node: Any, path: list[str], value: object, key: str) -> None:
    name, *rest = path
    if name == _DELETE and not rest:
        if value:
            node.clear()
        return
    index: Any = name
    if isinstance(node, list):
        if not name.removeprefix("-").isdigit() or not -len(node) <= int(name) < len(node):
            raise ConfigError(
                f"--cfg-options {key}: {name!r} indexes a list of {len(node)}. "
                f"Use a position from 0 to {len(node) - 1}."
            )
        index = int(name)
    if not rest:
        old = node[index] if isinstance(node, list) else node.get(index)
        node[index] = ConfigDict(value=_cast_like(old, value))["value"]  # Converts nested dicts.
        return
    child = node[index] if isinstance(node, list) else node.get(index)
    if not isinstance(child, dict | list | tuple | None) and rest != [_DELETE]:
        raise ConfigError(
            f"--cfg-options {key}: {name} is {child!r}, which has no keys. Set {name} itself."
        )
    # Copied, as a config can hold one object in two places.
    is_sequence = isinstance(child, list | tuple)
    changed = list(child) if is_sequence else ConfigDict(child if isinstance(child, dict) else {})
    _assign(changed, rest, value, key)
    node[index] = tuple(changed) if isinstance(child, tuple) else changed


def _cast_like(old: object, value: object) -> object:
    """Cast ``value`` to the type of ``old``: mmcv rejects a list scale and an int probability."""
    if isinstance(old, tuple) and isinstance(value, list):
        return tuple(value)
    return float(value) if type(old) is float and type(value) is int else value


def _child(node: object, name: str) -> object:
    if isinstance(node, list | tuple):
        return node[int(name)] if -len(node) <= int(name) < len(node) else None
    return node.get(name) if isinstance(node, Mapping) else None


def _check(key: str, before: Any, after: Any, scope: str | None) -> None:
    path = key.split(".")
    root = before
    if path[0] in before and path[0] not in TOP_LEVEL_KEYS:
        raise ConfigError(_helper_variable_message(key, before))
    for depth, name in enumerate(path):
        if isinstance(after, Mapping) and name != _DELETE:
            is_same_type = isinstance(before, Mapping) and before.get("type") == after.get("type")
            existing = set(before) if is_same_type else set()
            if name not in existing:
                accepted = accepted_keys(path[:depth], after, scope)
                if accepted is not None and name not in accepted:
                    known = accepted | existing if depth else accepted
                    raise ConfigError(_unknown_key_message(path, depth, known, root))
        before, after = _child(before, name), _child(after, name)


def _dotted_items(node: object, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield every dotted key that the Runner reads, with its value."""
    if isinstance(node, Mapping | list | tuple):
        for name, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            if prefix or name in TOP_LEVEL_KEYS:
                yield f"{prefix}{name}", value
                yield from _dotted_items(value, f"{prefix}{name}.")


def _helper_variable_message(key: str, cfg: Mapping[str, object]) -> str:
    name, dot, rest = key.partition(".")
    value = _without_scope(cfg[name])
    uses = [dotted for dotted, item in _dotted_items(cfg) if _without_scope(item) == value]
    uses = [dotted for dotted in uses if dotted.endswith(name)] or uses
    remedy = " and ".join(dotted + dot + rest for dotted in uses[:3]) or "the keys that use it"
    return (
        f"--cfg-options {key} would have no effect: {name} is a variable that the config file has "
        f"already used. Set {remedy} instead."
    )


def _without_scope(value: object) -> object:
    if isinstance(value, Mapping):
        return {k: _without_scope(v) for k, v in value.items() if k not in ("_scope_", _DELETE)}
    return [_without_scope(item) for item in value] if isinstance(value, list | tuple) else value


def _unknown_key_message(path: list[str], depth: int, known: set[str], cfg: object) -> str:
    key = ".".join(path)
    if key == "train_cfg.max_iters" and "max_epochs" in known:
        return (
            f"--cfg-options {key}: this config counts epochs. For a short run, give "
            "train_cfg.max_epochs=1 and train_dataloader.dataset.indices=N, for N images."
        )
    names = [name for name in known if isinstance(name, str)]
    nearest = [
        ".".join([*path[:depth], name, *path[depth + 1 :]])
        for name in difflib.get_close_matches(path[depth], names, n=1, cutoff=0.7)
    ]
    all_keys = [dotted for dotted, _ in _dotted_items(cfg) if dotted != key]
    same_name = [dotted for dotted in all_keys if dotted.endswith(f".{path[-1]}")]
    nearest = nearest or difflib.get_close_matches(key, same_name or all_keys, n=1, cutoff=0)
    return (
        f"--cfg-options {key}: {'.'.join(path[:depth]) or 'the config'} has no key {path[depth]!r}."
        f" The nearest is {nearest[0]}. To add a new key on purpose, write +{key}=VALUE."
    )


def _arguments(target: Callable[..., object]) -> set[str]:
    """Return a callable's argument names, including those its ``**kwargs`` pass to a parent."""
    if inspect.isclass(target):
        functions = [vars(cls)["__init__"] for cls in target.__mro__ if "__init__" in vars(cls)]
    else:
        functions = [target]
    names: set[str] = set()
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        names |= {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return names - {"self"}


def _words(text: str) -> set[str]:
    return set(text.split())


# The keys that mmengine and the toolboxes' tools read, besides the Runner's arguments.
_OPENMMLAB_KEYS = _words(
    "runner_type custom_imports model_wrapper_cfg find_unused_parameters sync_bn compile "
    "activation_checkpointing efficient_conv_bn_eval tta_model tta_pipeline"
)
_RUNNER_KEYS = _arguments(Runner) - {"cfg"}
TOP_LEVEL_KEYS = _RUNNER_KEYS | _OPENMMLAB_KEYS | {key.value for key in ConfigKey}
_LOADER_KEYS = _arguments(DataLoader) | {"num_batch_per_epoch"}
# The valid keys of dicts that no class signature fully describes, by the name of the parent key.
_KEYS_BY_PARENT = {
    "train_dataloader": _LOADER_KEYS,
    "val_dataloader": _LOADER_KEYS,
    "test_dataloader": _LOADER_KEYS,
    "randomness": _arguments(Runner.set_randomness),
    "auto_scale_lr": _words("enable base_batch_size"),
    "custom_imports": _words("imports allow_failed_imports"),
    "default_hooks": _words("runtime_info timer sampler_seed logger param_scheduler checkpoint"),
    "env_cfg": _words("cudnn_benchmark mp_cfg dist_cfg resource_limit"),
    "mp_cfg": _words("mp_start_method opencv_num_threads"),
    "dist_cfg": _words("backend timeout port"),
    "compile": _words("backend mode dynamic fullgraph options target"),
    "optim_wrapper": _words("constructor paramwise_cfg"),
    "clip_grad": _words("type max_norm norm_type clip_value error_if_nonfinite"),
    "paramwise_cfg": _words(
        "custom_keys bias_lr_mult bias_decay_mult norm_decay_mult dwconv_decay_mult "
        "flat_decay_mult dcn_offset_lr_mult bypass_duplicate decay_rate decay_type num_layers"
    ),
    "norm_cfg": _words("type requires_grad eps momentum affine num_groups track_running_stats"),
    "arch": {"base"} | _arguments(SCFormerArch) | _arguments(IFormerArch),
    "metainfo": _words("classes palette"),
    "filter_cfg": _words("filter_empty_gt min_size"),
    "nms": _words("iou_threshold score_threshold max_num class_agnostic split_thr min_score"),
}
_SEGMENTOR_TEST_KEYS = _words("mode crop_size stride")


def accepted_keys(path: list[str], node: Mapping[str, Any], scope: str | None) -> set[str] | None:
    """Return the keys that the dict ``node`` at ``path`` accepts, or None if it accepts any."""
    if not path:
        return TOP_LEVEL_KEYS
    if "custom_keys" in path or path == ["class_layers"]:
        return None
    parent = path[-1]
    defaults = {**_DEFAULT_TYPES, **(_TOP_LEVEL_DEFAULT_TYPES if len(path) == 1 else {})}
    types = [node["type"]] if "type" in node else defaults.get(parent, [])
    keys = set(_KEYS_BY_PARENT.get(parent, ()))
    if path == ["model", "test_cfg"] and "mode" in node:
        keys |= _SEGMENTOR_TEST_KEYS
    for kind in [*types, *(_FORWARDS_TO[kind] for kind in types if kind in _FORWARDS_TO)]:
        keys |= {"type", "_scope_"} | _type_arguments(kind, node.get("_scope_", scope))
    if types and path[0] in ("default_hooks", "custom_hooks"):
        keys.add("priority")
    if types and path[0] == "param_scheduler":
        keys.add("convert_to_iter_based")
    return keys


def _type_arguments(kind: str | type, scope: str | None) -> set[str]:
    if not isinstance(kind, str):
        return _arguments(kind)
    registries = importlib.import_module(f"{scope}.registry") if scope else root_registries
    for name in _REGISTRIES.split():
        registry = getattr(registries, name, None)
        target = (getattr(root_registries, name) if registry is None else registry).get(kind)
        if target is not None:
            return _arguments(target)
    return set()
