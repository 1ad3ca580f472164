"""Saves a picture of each test prediction."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from ..extras import require
from .datasets import data_paths, leaf_datasets


@HOOKS.register_module()
class DrawPredictionsHook(Hook):
    """Draws every test picture with the config's visualizer: labels left, prediction right.

    Args:
        out_dir: Gets one file a picture, at the picture's own path below its data folder.
    """

    def __init__(self, out_dir: str) -> None:
        self.out_dir = Path(out_dir)

    def before_test(self, runner: Any) -> None:
        datasets = leaf_datasets(runner.cfg.get("test_dataloader"))
        self.folders = [path.absolute() for each in datasets for path in data_paths(each)]

    def after_test_iter(
        self,
        runner: Any,
        batch_idx: int,
        data_batch: Any = None,
        outputs: Sequence[Any] | None = None,
    ) -> None:
        for sample in outputs or ():
            source = Path(sample.img_path).absolute()
            below = [source.relative_to(f) for f in self.folders if source.is_relative_to(f)]
            name = below[0] if below and ".." not in below[0].parts else Path(source.name)
            # The added suffix keeps a.jpg apart from a.png, and never overwrites the source.
            target = self.out_dir / name.with_name(f"{name.name}.png")
            target.parent.mkdir(parents=True, exist_ok=True)
            picture = require("mmcv").imread(str(source), channel_order="rgb")
            runner.visualizer.add_datasample(source.name, picture, sample, out_file=str(target))
