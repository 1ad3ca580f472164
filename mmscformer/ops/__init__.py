"""Fallbacks for mmcv's compiled ops, built on torchvision and PyTorch.

mmdet and mmseg cannot be imported without ``mmcv._ext``, so an importer supplies that module. This
package can go when mmcv ships wheels with its ops for current PyTorch.
"""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType

_MODULE = "mmcv._ext"


class _FallbackImporter(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == _MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        # Imported only now, because they import torchvision.
        from . import common, deformable, misc, nms, roi_align

        for ops in (deformable, misc, nms, roi_align):
            vars(module).update({name: getattr(ops, name) for name in ops.__all__})
        vars(module)["__getattr__"] = common.missing_op


def install() -> None:
    """Add the fallback as the last importer, so that it is asked only when mmcv has no ops."""
    if not any(isinstance(finder, _FallbackImporter) for finder in sys.meta_path):
        sys.meta_path.append(_FallbackImporter())


def has_compiled_ops() -> bool:
    """Return whether a compiled mmcv is installed, without importing it."""
    mmcv = find_spec("mmcv")
    folders = mmcv.submodule_search_locations if mmcv else None
    return bool(folders) and PathFinder.find_spec(_MODULE, folders) is not None
