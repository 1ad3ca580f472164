"""Finds the task that a config belongs to, by its model or else its toolbox."""

from mmengine.config import Config

from ..extras import require
from .interface import Task

_PACKAGE_BY_SCOPE = {
    "mmdet": "mmscformer.det",
    "mmseg": "mmscformer.seg",
    "mmpretrain": "mmscformer.cls",
}
_PACKAGE_BY_MODEL: dict[object, str] = {"AGW": "mmscformer.reid"}


def task_of(cfg: Config) -> Task:
    package = _PACKAGE_BY_MODEL.get((cfg.get("model") or {}).get("type"))
    package = package or _PACKAGE_BY_SCOPE.get(cfg.get("default_scope"))
    return require(package).TASK if package else Task()
