"""Python 3.14 dropped ``pkgutil.find_loader``. Delete this when mmengine no longer calls it."""

import pkgutil
from importlib.util import find_spec


def _find_loader(name: str) -> object:
    spec = find_spec(name)
    return spec and spec.loader


def install() -> None:
    vars(pkgutil).setdefault("find_loader", _find_loader)
