"""Lets a Runner test with the fused backbone."""

from typing import Any

from mmengine.hooks import Hook

from .fusion import fuse_in_place


class FuseHook(Hook):
    """Fuses the model once its weights are loaded. The Runner can then only test."""

    def before_test(self, runner: Any) -> None:
        fuse_in_place(runner.model)
