"""Process-wide patches to the OpenMMLab stack, and the start-up file that applies them."""

import copy
import importlib
import pkgutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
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
    if not any(isinstance(finder, _PatchAfterImport) for finder in sys.meta_path):
        sys.meta_path.insert(0, _PatchAfterImport())
    for name, patch in _PATCH_BY_MODULE.items():
        if sys.modules.get(name):
            patch(sys.modules[name])


def _find_loader(name: str) -> object:
    """Replace ``pkgutil.find_loader``, which mmengine calls and Python 3.14 has removed."""
    spec = find_spec(name)
    return spec and spec.loader


def _register(mmengine: ModuleType) -> None:
    """Register our classes.

    Registering at ``import mmscformer`` would import torch, which ``--help`` and ONNX models do not
    need. A registry's ``locations`` would not work, because child registries ignore their parent's.
    """
    for name in ("backbones.registered", "backbones.baseline", "optim", "bundled"):
        importlib.import_module(f"{__package__}.{name}")


def _disable_broken_multimodal(dependency: ModuleType) -> None:
    """Switch off mmpretrain's multimodal models if the installed transformers cannot support them.

    mmpretrain imports them beside any transformers from 4.28 on, and they need functions that later
    releases removed. The error would stop every mmpretrain model, and mmdet, which imports those.
    """
    if not dependency.WITH_MULTIMODAL:
        return
    try:
        from transformers.modeling_utils import (  # noqa: F401
            apply_chunking_to_forward,
            find_pruneable_heads_and_indices,
            prune_linear_layer,
        )
    except ImportError:
        vars(dependency)["WITH_MULTIMODAL"] = False


_PATCH_BY_MODULE: dict[str, Callable[[ModuleType], None]] = {
    "mmengine": _register,
    "mmpretrain.utils.dependency": _disable_broken_multimodal,
}


class _PatchAfterImport(MetaPathFinder):
    """Applies a module's patch as soon as that module has been imported."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in _PATCH_BY_MODULE:
            return None
        finders = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (f.find_spec(fullname, path, target) for f in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module
        spec.loader = copy.copy(spec.loader)

        def execute_then_patch(module: ModuleType) -> None:
            execute(module)
            _PATCH_BY_MODULE[fullname](module)

        spec.loader.exec_module = execute_then_patch  # type: ignore[method-assign]
        return spec


# The two finders below are written into a .pth file, which stays in the user's environment across
# upgrades. So each may assume only one thing about mmscformer.
#
# This finder goes last in sys.meta_path, so it is asked only if mmcv has no compiled ops. It
# assumes that importing mmscformer appends a finder for the ops.
_OPS_FINDER = """\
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

# mmengine reads a config's bases before its custom_imports, so this finder imports mmscformer at
# the first "mmscformer::" base. It assumes that the import makes mmengine resolve such names.
_BASES_FINDER = """\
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

_START_UP_CODE = _OPS_FINDER + _BASES_FINDER
_START_UP_HEADER = "# Written by `mmscformer env --enable-ops`. Deleting this file undoes that."


def start_up_file() -> Path:
    """Return the path of the start-up file, which Python runs whenever it starts."""
    return Path(sysconfig.get_path("purelib"), "mmscformer_ops.pth")


def enable_ops(enabled: bool = True) -> Path:
    """Let every program in this environment find the fallback ops and our configs, or undo that.

    Returns:
        The path of the file that was written or deleted.
    """
    path = start_up_file()
    try:
        if enabled:
            statement = f"import sys; exec({_START_UP_CODE!r}, dict(sys=sys))"
            with atomic_write(path) as file:
                file.write(f"{_START_UP_HEADER}\n{statement}\n".encode())
        else:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot change {path}: {error.strerror}. Run this as the environment's owner, or put "
            "`import mmscformer` first in the program."
        ) from error
    return path
