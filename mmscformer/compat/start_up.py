"""Gives the fallback ops and ``mmscformer::`` bases to programs that have not imported us."""

import sysconfig
from pathlib import Path

from ..errors import UserError
from ..files import atomic_write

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
