"""Keeps every released import path and name working. ``table.py`` lists them."""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from ..extras import require
from .table import ALIASES

_ROOT = __name__.partition(".")[0]


def _in_full(path: str) -> str:
    return f"{_ROOT}.{path}".removesuffix(".")


_MODULES = {_in_full(old): _in_full(new) for old, new in ALIASES.items() if ":" not in old}
# By the module that is asked, as it is called now: the names that have left it, submodules too.
_NAMES: dict[str, dict[str, str]] = {}
for _old, _new in ALIASES.items():
    _module, _, _name = _old.rpartition(":" if ":" in _old else ".")
    _NAMES.setdefault(_MODULES.get(_in_full(_module), _in_full(_module)), {})[_name] = _new


def former_name(module: str, name: str) -> object:
    """The ``__getattr__`` of a module that has lost names."""
    if name not in _NAMES.get(module, ()):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    home, _, new_name = _NAMES[module][name].partition(":")
    found = require(_in_full(home))
    return getattr(found, new_name) if new_name else found


def _module_with_former_names(spec: ModuleSpec) -> ModuleType:
    module = ModuleType(spec.name)
    vars(module)["__getattr__"] = partial(former_name, spec.name)
    return module


class _Importer(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in _MODULES:
            return ModuleSpec(fullname, self)
        spec = PathFinder.find_spec(fullname, path) if fullname in _NAMES else None
        if spec and spec.loader:
            spec.loader.create_module = _module_with_former_names  # type: ignore[method-assign]
        return spec

    def exec_module(self, module: ModuleType) -> None:
        # The module itself and no copy, so that its classes register once and patches take effect.
        sys.modules[module.__name__] = importlib.import_module(_MODULES[module.__name__])


sys.meta_path.insert(0, _Importer())
