"""Spares the tests what mmengine repeats for every config, Runner and dataset.

Importing this applies it. None of it changes a result.
"""

import functools
import gc

from mmengine.config import config, utils
from mmengine.runner import runner

for module, name in [
    (config, "is_installed"),  # These two scan the installed packages.
    (config, "get_installed_path"),
    (utils, "load"),  # A toolbox's whole model index, for each base config.
    (runner, "collect_env"),  # It starts the compilers.
]:
    setattr(module, name, functools.cache(getattr(module, name)))

# yapf takes seconds to lay out a config. One fixture, of odd class names, puts it back.
format_with_yapf, config.FormatCode = config.FormatCode, lambda text, **_: (text, False)


def freeze_survivors():
    """mmengine collects garbage for each dataset, and would walk all of these every time."""
    gc.collect()
    gc.freeze()
