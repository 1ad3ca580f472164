"""Spares the tests what the stack repeats for every config, Runner and data set.

Importing this applies it. None of it changes a result.
"""

import functools
import gc

import mmengine.config.config as config_module
import mmengine.runner.runner as runner_module

for name in ("is_installed", "get_installed_path"):  # Each scans the installed packages.
    setattr(config_module, name, functools.cache(getattr(config_module, name)))
runner_module.collect_env = functools.cache(runner_module.collect_env)  # It starts the compilers.


def forget_imports():
    """mmengine collects garbage for each data set, and would walk the toolboxes every time."""
    gc.collect()
    gc.freeze()
