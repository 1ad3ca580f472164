"""Released functions whose arguments have changed, over the code that replaced them."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ..extras import missing_packages_explained
from ..files import PathLike, output_file
from ..weights import Checkpoint, whole_model
from ..weights.backbone import Loadable, check_same_function, load_backbone
from ..weights.state import State

if TYPE_CHECKING:
    from mmengine.runner import Runner

    from ..scaffold.planning import NewConfig

Contents = dict[str, Any]


def init_detector(output: PathLike, **options: Any) -> "NewConfig":
    """``init_config``, with the fields of a ``DetectionData`` among its options."""
    with missing_packages_explained():
        from ..scaffold.detector import DetectionData

    return _init(output, DetectionData, options)


def init_segmentor(output: PathLike, **options: Any) -> "NewConfig":
    """``init_config``, with the fields of a ``SegmentationData`` among its options."""
    with missing_packages_explained():
        from ..scaffold.segmentor import SegmentationData

    return _init(output, SegmentationData, options)


def _init(output: PathLike, data_class: type, options: dict[str, Any]) -> "NewConfig":
    from ..scaffold.skeleton import init_config

    given = {f.name: options.pop(f.name) for f in fields(data_class) if f.name in options}
    return init_config(output, data_class(**given), **{"timing": False, **options})


def check_target(path: PathLike, force: bool) -> Path:
    return output_file(path, ".py", force=force)


def are_imagenet_ids(classes: Sequence[str]) -> bool:
    from ..data.imagenet import are_wordnet_ids, is_imagenet

    return are_wordnet_ids(classes) and is_imagenet(classes, len(classes))


def fill_backbone(
    backbone: Loadable, checkpoint: Contents, name: str, prefix: str | None = None
) -> int:
    return load_backbone(backbone, Checkpoint(name, checkpoint), prefix)


def check_recorded_arch(checkpoint: Contents, arch: Mapping[str, Any], name: str) -> None:
    check_same_function(Checkpoint(name, checkpoint), dict(arch))


def fitting_state(
    model: nn.Module, checkpoint: Contents, name: str, allow_new_heads: bool = False
) -> State:
    return whole_model.state_for(model, Checkpoint(name, checkpoint), allow_new_heads)


def recorded_classes(checkpoint: Contents) -> list[str] | None:
    return Checkpoint("", checkpoint).classes


def check_classes(checkpoint: Contents, classes: list[str] | None, name: str) -> None:
    whole_model.check_same_classes(Checkpoint(name, checkpoint), classes)


def is_resumable(checkpoint: Contents) -> bool:
    return Checkpoint("", checkpoint).is_resumable


def check_resumable(checkpoint: Contents, name: str) -> None:
    from ..engine.start import check_can_resume

    check_can_resume(Checkpoint(name, checkpoint))


def outlines(folder: Path) -> dict[Path, Contents]:
    from ..engine.checkpoint_folder import outline_folder

    return {path: outline.contents for path, outline in outline_folder(folder).items()}


def newest_whole(folder: Path) -> Path | None:
    from ..engine.checkpoint_folder import newest_checkpoint

    return Path(newest.name) if (newest := newest_checkpoint(folder)) else None


def restore_optimizer(
    runner: "Runner", checkpoint: Contents, name: str, with_schedulers: bool
) -> None:
    from ..engine.schedule import restore_schedule

    stateless = {} if with_schedulers else {"param_schedulers": None}
    restore_schedule(runner, Checkpoint(name, checkpoint | stateless), True, True)
