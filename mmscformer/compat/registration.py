"""Registers our classes as soon as mmengine is in use, and so imports torch no sooner.

A child registry does not ask its parent's ``locations``. Delete this when it does.
"""

import copy
import importlib
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_ROOT = __name__.partition(".")[0]
_REGISTERING = ("backbones", "optim", "compat.config_bases")


def _register() -> None:
    for name in _REGISTERING:
        importlib.import_module(f"{_ROOT}.{name}")


class _Watcher(MetaPathFinder):
    """Where a module of ours brings mmengine in, it waits until that module is whole."""

    unfinished = 0

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != "mmengine" and not fullname.startswith(f"{_ROOT}."):
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(fullname, path, target) for each in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute, spec.loader = spec.loader.exec_module, copy.copy(spec.loader)

        def execute_then_register(module: ModuleType) -> None:
            self.unfinished += 1
            try:
                execute(module)
            finally:
                self.unfinished -= 1
            if not self.unfinished and sys.modules.get("mmengine") and self in sys.meta_path:
                sys.meta_path.remove(self)
                _register()

        spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    if sys.modules.get("mmengine"):
        _register()
    elif not any(isinstance(each, _Watcher) for each in sys.meta_path):
        sys.meta_path.insert(0, _Watcher())
