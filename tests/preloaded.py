"""What the fork server imports once, for all the processes that tests start from it."""

import importlib

from . import shortcuts

for name in ("apis.train", "apis.test", "cli", "det", "seg"):
    importlib.import_module(f"mmscformer.{name}")
for name in ("tests.engine.faults", "tests.engine.toy", "mmdet.engine", "mmseg.engine"):
    importlib.import_module(name)
shortcuts.freeze_survivors()
