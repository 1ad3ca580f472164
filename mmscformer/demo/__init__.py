"""Trains a small detector and a small segmentor on drawn shapes, with nothing to download."""

import os
from pathlib import Path

from ..apis.test import test
from ..apis.train import train
from ..compat.cuda_build import cuda_problem
from ..config.reading import BUNDLED_DIR
from ..data.log import warn
from ..extras import require
from ..files import json_that, refuse_foreign
from .shapes import draw_dataset, is_drawn

_CONFIGS = {"Mask R-CNN": "maskrcnn_shapes", "Semantic FPN": "fpn_shapes"}


def run_demo(
    work_dir: str | os.PathLike[str] = "work_dirs/demo", iterations: int | None = None
) -> dict[str, dict[str, float | None]]:
    """Draw the data, train both models, and return each one's metrics on held-out pictures.

    Args:
        work_dir: Gets ``data/``, and for each model its checkpoint and ``predictions/``.
        iterations: Training steps for each model, in place of the configs'.
    """
    for toolbox in ("mmdet.models", "mmseg.models"):
        require(toolbox)
    work_dir = Path(work_dir).expanduser()
    data = work_dir / "data"
    if any(data.glob("*")):  # Then all that is here must be an earlier demo's.
        labels = data / "train.json"
        refuse_foreign(labels if labels.exists() else data, json_that(is_drawn))
        for name in _CONFIGS.values():
            for earlier in (work_dir / name / "predictions").glob("[0-9]" * 4 + ".png"):
                earlier.unlink()
    draw_dataset(data)
    options = {"val_cfg": None, "val_dataloader": None, "val_evaluator": None}  # test() scores.
    length = {} if iterations is None else {"train_cfg.max_iters": iterations}
    device = None
    if problem := cuda_problem():  # The demo is small enough for a CPU.
        warn(f"{problem} The demo runs on the CPU.")
        device = "cpu"
    results = {}
    for title, name in _CONFIGS.items():
        config, folder = BUNDLED_DIR / "examples" / f"{name}.py", Path(work_dir, name)
        runner = train(
            config,
            work_dir=folder,
            data_root=data,
            device=device,
            restart=True,
            cfg_options=options | length,
        )
        results[title] = test(
            config,
            str(runner.checkpoint_hook.last_ckpt),
            work_dir=folder,
            data_root=data,
            device=device,
            show_dir=folder / "predictions",
            out=folder / "metrics.json",
        )
    return results
