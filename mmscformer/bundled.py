"""Lets a config inherit from a bundled one, as in ``_base_ = ["mmscformer::NAME.py"]``.

Importing this module patches mmengine. It can go once plugins can join mmengine's package list.
"""

import difflib
from importlib.util import find_spec
from pathlib import Path

from mmengine.config import Config

from .errors import ConfigError
from .extras import require

PREFIX = "mmscformer::"
_PACKAGE = Path(__file__).resolve().parent
# The configs are inside the package in a wheel, and beside it in a checkout.
BUNDLED_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
_stock_lookup = Config._get_cfg_path


def bundled_base(base: str) -> Path:
    """Return the file that ``mmscformer::NAME`` stands for. The ``.py`` may be left out."""
    name = base.removeprefix(PREFIX).removesuffix(".py") + ".py"
    if (BUNDLED_DIR / name).is_file():
        return BUNDLED_DIR / name
    names = [path.relative_to(BUNDLED_DIR).as_posix() for path in BUNDLED_DIR.rglob("*.py")]
    (nearest,) = difflib.get_close_matches(name, names, n=1, cutoff=0)
    raise ConfigError(f"{base} is not a bundled config. The nearest is {PREFIX}{nearest}.")


def _lookup(base: str, filename: str) -> tuple[str, str | None]:
    if base.startswith(PREFIX):
        return str(bundled_base(base)), None  # No scope: our classes are in the root registries.
    toolbox, _, name = base.partition("::")
    if toolbox in ("mmdet", "mmseg", "mmpretrain"):
        # Reading a config must not import an installed toolbox. For a missing one, this raises.
        origin = getattr(find_spec(toolbox), "origin", None) or require(toolbox).__file__
        file = Path(str(origin)).parent / ".mim/configs" / name
        if file.is_file():  # mmengine would first parse the toolbox's whole model index.
            return str(file), toolbox
        require("pkg_resources")  # mmengine finds the toolbox through it.
    return _stock_lookup(base, filename)


Config._get_cfg_path = staticmethod(_lookup)
