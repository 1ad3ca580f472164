"""Which keys a place in a config accepts, beyond those that the config spells out."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mmengine import registry as root_registries
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from ..backbones import IFormerArch, SCFormerArch

_REGISTRIES = (
    "MODELS HOOKS LOOPS OPTIMIZERS OPTIM_WRAPPERS PARAM_SCHEDULERS DATASETS TRANSFORMS METRICS "
    "DATA_SAMPLERS TASK_UTILS VISUALIZERS VISBACKENDS LOG_PROCESSORS WEIGHT_INITIALIZERS "
    "MODEL_WRAPPERS EVALUATOR"
)


def _arguments(target: Callable[..., object]) -> set[str]:
    """A callable's argument names, with those that it hands to its parent through ``**kwargs``."""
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


TOP_LEVEL_KEYS = (_arguments(Runner) - {"cfg"}) | _words(
    "runner_type custom_imports model_wrapper_cfg find_unused_parameters sync_bn compile "
    "activation_checkpointing efficient_conv_bn_eval tta_model tta_pipeline accumulate restart "
    "pretraining compile_backbone class_layers heads_from run_device report default_batch_size"
)
_LOADER_KEYS = _arguments(DataLoader) | {"num_batch_per_epoch"}
# For dicts that no class's signature describes in full, by the key that holds them.
_KEYS_BY_PLACE = {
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
_SEGMENTOR_TEST_KEYS = _words("mode crop_size stride")


def accepted_keys(path: list[str], node: Mapping[str, Any], scope: str | None) -> set[str] | None:
    """The keys that the dict ``node`` at ``path`` can take, or None if it takes any."""
    if not path:
        return TOP_LEVEL_KEYS
    if "custom_keys" in path or path == ["class_layers"]:
        return None
    place = path[-1]
    defaults = {**_DEFAULT_TYPES, **(_TOP_LEVEL_DEFAULT_TYPES if len(path) == 1 else {})}
    types = [node["type"]] if "type" in node else defaults.get(place, [])
    keys = set(_KEYS_BY_PLACE.get(place, ()))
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
