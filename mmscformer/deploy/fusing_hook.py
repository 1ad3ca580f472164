"""Lets a Runner test with the fused backbone."""

from mmengine.hooks import Hook
from mmengine.runner import Runner

from .fusion import fuse_in_place


class FuseHook(Hook):
    """Fuses the model once its weights are loaded. The Runner can then only test."""

    def before_test(self, runner: Runner) -> None:
        fuse_in_place(runner.model)
