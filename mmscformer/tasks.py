"""Finds the task that a config belongs to, by its toolbox."""

from mmengine.config import Config

from .engine.task import Task
from .extras import require

_PACKAGE_BY_SCOPE = {
    "mmdet": "mmscformer.det",
    "mmseg": "mmscformer.seg",
    "mmpretrain": "mmscformer.cls",
}


def task_of(cfg: Config) -> Task:
    package = _PACKAGE_BY_SCOPE.get(cfg.get("default_scope"))
    return require(package).TASK if package else Task()
