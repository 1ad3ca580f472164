"""Process-wide patches to the OpenMMLab stack, for what no registry reaches."""

import copy
import importlib
import pkgutil
import sys
import sysconfig
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from . import ops
from .errors import UserError
from .fileio import atomic_write


def apply() -> None:
    """Apply the patches. Calling it again changes nothing."""
    ops.install()
    vars(pkgutil).setdefault("find_loader", _find_loader)
    if sys.modules.get("mmengine"):
        _register()
    elif not any(isinstance(finder, _RegisterWithMMEngine) for finder in sys.meta_path):
        sys.meta_path.insert(0, _RegisterWithMMEngine())


def _find_loader(name: str) -> object:
    """mmengine calls ``pkgutil.find_loader``, which Python 3.14 has dropped."""
    spec = find_spec(name)
    return spec and spec.loader


def _register() -> None:
    for name in ("backbones", "optim", "bundled"):
        importlib.import_module(f"{__package__}.{name}")


class _RegisterWithMMEngine(MetaPathFinder):
    """Registers our classes as soon as mmengine has been imported.

    Registering at ``import mmscformer`` would import torch, which ``--help`` and ONNX models do
    without. A registry's ``locations`` cannot serve: child registries do not read their parent's.
    """

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != "mmengine":
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute, spec.loader = spec.loader.exec_module, copy.copy(spec.loader)

        def execute_then_register(module: ModuleType) -> None:
            execute(module)
            sys.meta_path.remove(self)
            _register()

        spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec


# Last in sys.meta_path, so it is asked only for what nothing else has. It outlives this version,
# so it relies on one thing: importing mmscformer adds a finder of the ops.
_FINDER = """\
class MMSCFormerOpsFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "mmcv._ext":
            return None
        from importlib.util import find_spec
        if find_spec("mmscformer") is None:
            return None
        import mmscformer
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(filter(None, (each.find_spec(name, path) for each in later)), None)
sys.meta_path.append(MMSCFormerOpsFinder())
"""


# mmengine reads a config's bases before its custom_imports. This imports mmscformer at the first
# base that names it, and relies on one thing: that import teaches mmengine such names.
_FINDER += """\
class MMSCFormerBasesFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "mmengine.config.config":
            return None
        from importlib.machinery import PathFinder
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return None
        execute = spec.loader.exec_module
        def execute_and_wrap(module):
            execute(module)
            stock = module.Config._get_cfg_path
            def lookup(base, filename):
                if not base.startswith("mmscformer::"):
                    return stock(base, filename)
                module.Config._get_cfg_path = staticmethod(stock)
                import mmscformer
                return module.Config._get_cfg_path(base, filename)
            module.Config._get_cfg_path = staticmethod(lookup)
        spec.loader.exec_module = execute_and_wrap
        return spec
sys.meta_path.insert(0, MMSCFormerBasesFinder())
"""


_HEADING = "# Written by `mmscformer env --enable-ops`. Deleting this file undoes that."


def hook_file() -> Path:
    return Path(sysconfig.get_path("purelib"), "mmscformer_ops.pth")


def enable_ops(enabled: bool = True) -> Path:
    """Let every program in this environment find the fallback ops and our configs, or undo that.

    Returns:
        The one file that this writes or deletes.
    """
    path = hook_file()
    try:
        if enabled:
            with atomic_write(path) as file:
                file.write(f"{_HEADING}\nimport sys; exec({_FINDER!r}, dict(sys=sys))\n".encode())
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot change {path}: {error.strerror}. Run this as the environment's owner, or put "
            "`import mmscformer` first in the program."
        ) from error
    return path
