"""The error for what only compiled mmcv can do."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

from ..errors import UnsupportedOpError

FALLBACK_OPS = (
    "nms",
    "roi_align",
    "sigmoid_focal_loss",
    "ms_deform_attn",
    "deform_conv",
    "modulated_deform_conv",
    "soft_nms",
    "nms_match",
    "carafe",
    "psa_mask",
    "masked_conv",
)
_MODULE = "mmcv._ext"


def unsupported(what: str) -> UnsupportedOpError:
    """The error for an op, or a mode of one, that only compiled mmcv has."""
    return UnsupportedOpError(
        f"{what} needs compiled mmcv, and this environment has mmcv-lite. The fallback covers "
        f"{', '.join(FALLBACK_OPS)}. Choose a model without it, or use an environment with "
        "compiled mmcv (docs/install.md)."
    )


def _refusing_op(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    # mmcv checks at import that every op exists, so the refusal has to wait for the call.
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise unsupported(f"The mmcv op {name!r}")

    return refuse


class _FallbackImporter(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname == _MODULE else None

    def exec_module(self, module: ModuleType) -> None:
        # Not before they are needed: they import torchvision.
        from . import deformable, misc, nms, roi_align

        for ops in (deformable, misc, nms, roi_align):
            vars(module).update({name: getattr(ops, name) for name in ops.__all__})
        vars(module)["__getattr__"] = _refusing_op


def install() -> None:
    """Add the fallback as the last importer, so that it is asked only when mmcv has no ops."""
    if not any(isinstance(finder, _FallbackImporter) for finder in sys.meta_path):
        sys.meta_path.append(_FallbackImporter())


def has_compiled_ops() -> bool:
    """Whether a compiled mmcv is installed. Does not import it."""
    mmcv = find_spec("mmcv")
    folders = mmcv.submodule_search_locations if mmcv else None
    return bool(folders) and PathFinder.find_spec(_MODULE, folders) is not None
