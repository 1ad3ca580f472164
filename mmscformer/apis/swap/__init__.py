"""``swap``: replaces the backbone in an mmdet or mmseg config, and adapts the rest to it."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine.registry import DefaultScope

from ...backbones.registered import ARCH_NAMES, BACKBONES, StagedBackbone
from ...checkpoint.initial_weights import RANDOM_WEIGHTS, InitialWeights
from ...checkpoint.starter import starter_names
from ...engine.config import load_config, write_config
from ...errors import ConfigError, UserError
from ...extras import require
from ...fileio import PathLike, expands_home, output_file
from ...inference.load_model import quiet_log
from . import recipe
from .backbone import BackboneSlot, Probe, find_backbone, fit_widths, is_pyramid_neck, stages_for
from .smoke_test import describe_error, smoke_test
from .source import (
    Settings,
    SourceConfig,
    base_references,
    has_settings,
    overrides,
    plain_copy,
    read_source,
    resolve_teacher_config,
    type_of,
)

_OPENING_COMMENT = "Written by `mmscformer swap`. Edit it freely."
_DROPPED_BACKBONE_KEYS = ("dcn", "plugins", "sac", "conv_cfg", "drop_path_rate")


@dataclass(frozen=True)
class Swapped:
    """The config that ``swap`` wrote, and a description of each change."""

    path: Path
    changes: list[str]


@expands_home
def swap(
    config: PathLike,
    output: PathLike,
    *,
    arch: str = "s",
    pretrained: bool | PathLike = True,
    force: bool = False,
) -> Swapped:
    """Write a config that inherits from an mmdet or mmseg one, with our backbone in it.

    Args:
        config: A path, or a stock config as in 'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py'.
        output: The config to write.
        arch: An SCFormer variant, or iformer_s, iformer_b or iformer_l.
        pretrained: True for the starter weights, if the variant has them; False for random
            weights; or the backbone's weights, as a path, URL or hub name.
        force: Replace ``output`` if it exists.

    Raises:
        ConfigError: The model cannot take our backbone, or the smoke test fails. Nothing is
            written then.
    """
    arch = arch.lower()
    if arch not in ARCH_NAMES:
        raise ConfigError(f"--arch must be one of {', '.join(ARCH_NAMES)}, not {arch!r}.")
    path = output_file(output, ".py", rule="A config's name must end in .py", force=force)
    source = read_source(config)
    if path.resolve() in source.files:
        raise ConfigError(f"The new config inherits from {path}. Give it another name.")
    cfg = plain_copy(source.settings)
    require(f"{cfg['default_scope']}.models")
    name = arch if arch in BACKBONES else f"scformer_{arch}"
    draft = path.with_name(f"{path.stem}_draft_{uuid.uuid4().hex[:8]}.py")
    try:
        scope = DefaultScope.overwrite_default_scope(cfg["default_scope"])
        with scope, quiet_log(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            changes = list(_edit_config(cfg, name, _weights_for(name, pretrained)))
            changes += recipe.keep_recipe(cfg, source.files)
            _write(draft, source, cfg)
            changes += smoke_test(load_config(draft), source.settings)
        draft.replace(path)
    except ConfigError as error:
        raise ConfigError(f"Cannot swap the backbone of {config}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)
    if not source.is_inheritable:
        changes.append("every setting is written out: a pure-Python config cannot be a _base_")
    return Swapped(path, changes)


def _weights_for(name: str, pretrained: bool | PathLike) -> InitialWeights:
    """The default, True, means random weights for a backbone that has no starter weights."""
    if pretrained is True and name not in starter_names():
        return RANDOM_WEIGHTS
    return InitialWeights.parse(pretrained).absolute()


def _edit_config(cfg: Settings, name: str, weights: InitialWeights) -> Iterator[str]:
    """Edit ``cfg`` in place, and yield a description of each change."""
    slot = find_backbone(cfg["model"])
    yield from recipe.use_torch_sync_bn(cfg)
    try:
        yield from _replace_backbone(slot, *BACKBONES[name], weights.source)
    except UserError:
        raise
    except Exception as error:  # The toolbox's or the user's code can raise anything.
        raise ConfigError(f"measuring its feature maps fails. {describe_error(error)}") from error
    lacks_starter = weights.is_random and name not in starter_names()
    hint = "; only SCFormer has starter weights" if lacks_starter else ""
    yield f"it starts from {weights}{hint}"
    yield from recipe.clear_old_weights(cfg, slot)
    yield from recipe.use_rgb_input(cfg, slot)
    yield from recipe.adapt_optimizer(cfg, has_weights=not weights.is_random)
    yield from recipe.use_our_runner(cfg)
    if resolve_teacher_config(cfg):
        yield "teacher_config points into the installed toolbox"


def _replace_backbone(
    slot: BackboneSlot, family: type[StagedBackbone], arch: str, weights: str | None
) -> Iterator[str]:
    old_model = plain_copy(slot.model)
    old = slot.backbone
    probe = Probe(slot)
    maps = probe.run([old])
    neck: Any = slot.model.get("neck")
    if is_pyramid_neck(neck):
        maps = probe.run([neck], maps)
        slot.model["neck"] = None
        yield f"removed the {type_of(neck)} neck: the new feature maps already form a pyramid"
    measured = probe.measure(maps, type_of(old))
    stages = stages_for(measured.strides, family, type_of(old))
    new = dict(type=family.family, arch=arch, **stages)
    if slot.in_channels != 3:
        new["in_channels"] = slot.in_channels
    if old.get("with_cp"):
        new["with_cp"] = True
    norm = type_of(old.get("norm_cfg"))
    if "SyncBN" in norm or (norm == "GN" and not weights):
        new["norm_cfg"] = dict(type="GN" if norm == "GN" else "SyncBN")
    if weights:
        new["init_cfg"] = dict(type="Pretrained", checkpoint=weights)
    slot.replace_backbone(new)

    widths = [family.variants[arch].channels[i] for i in stages["out_indices"]]
    dilated = ", dilated" if "output_stride" in stages else ""
    yield (
        f"{family.family}-{arch.upper()} replaces {type_of(old)}, at the same strides: "
        f"{measured.strides}{dilated}"
    )
    resized = fit_widths(slot, probe, old_model, maps, widths)
    if resized:
        yield f"widths {widths} in place of {measured.widths}, for {' and '.join(resized)}"
    dropped = [key for key in _DROPPED_BACKBONE_KEYS if old.get(key)]
    if dropped:
        yield f"dropped the old backbone's {' and '.join(dropped)}"
    if norm == "GN" and weights:
        yield "the backbone has BatchNorm, as its weights do; --no-pretrained would keep GroupNorm"
    if old.get("norm_eval") or old.get("frozen_stages", -1) >= 0:
        yield "no stage is frozen, and BatchNorm keeps its statistics only where batches are small"


def _write(path: Path, source: SourceConfig, cfg: Settings) -> None:
    """Write ``cfg`` as overrides of the source config, or in full if that cannot be inherited.

    mmengine resolves some stock configs' names to the wrong file, so the result is read back.
    """
    if not source.is_inheritable:
        write_config(path, {_OPENING_COMMENT: cfg})
        return
    changes = overrides(source.settings, cfg)
    for base in base_references(source, path.parent):
        write_config(path, {_OPENING_COMMENT: {"_base_": [base], **changes}})
        with suppress(ConfigError):
            if has_settings(load_config(path), cfg):
                return
    load_config(path)  # If the file does not load at all, raise that error instead.
    raise ConfigError("its values change when it is used as a _base_, or each time it is loaded.")
