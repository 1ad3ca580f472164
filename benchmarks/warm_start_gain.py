"""Compares SCFormer-XXS from scratch, SCFormer-XXS after a warm start, and ImageNet's ResNet-18.

    python benchmarks/warm_start_gain.py cifar10 data/cifar10 --seed 0
    python benchmarks/warm_start_gain.py nuclei data/nuclei --seed 0

The warm start sees the training images only. Times are CPU seconds, so run it on one thread.
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

import mmscformer
from mmscformer.bundled import BUNDLED_DIR
from mmscformer.data.tree import find_images

LABELS_PER_CLASS = 50
PEER = dict(type="mmpretrain.TIMMBackbone", model_name="resnet18.a1_in1k", pretrained=True)


def cifar10(root: Path, scratch_dir: Path, is_peer: bool) -> Config:
    few = scratch_dir / "few"
    for folder in (root / "train").iterdir():
        (few / folder.name).mkdir(parents=True, exist_ok=True)
        for path in find_images(folder)[:LABELS_PER_CLASS]:
            shutil.copy(path, few / folder.name)
    cfg = mmscformer.load_config(BUNDLED_DIR / "examples/scformer_xxs_cifar10.py", None, root)
    cfg.train_dataloader.update(batch_size=32, sampler=dict(type="InfiniteSampler"))
    cfg.train_dataloader.dataset.data_prefix = str(few)
    cfg.optim_wrapper.optimizer.lr = 1e-3
    if is_peer:
        cfg.model.backbone = {**PEER, "features_only": True, "out_indices": (4,)}
        cfg.model.neck.in_channels = cfg.model.head.in_channels = 512
    return cfg


def nuclei(root: Path, scratch_dir: Path, is_peer: bool) -> Config:
    cfg = mmscformer.load_config(BUNDLED_DIR / "examples/maskrcnn_nuclei.py", None, root)
    if is_peer:
        cfg.model.backbone = {**PEER, "features_only": True, "out_indices": (1, 2, 3, 4)}
        cfg.model.neck.in_channels = [64, 128, 256, 512]
    return cfg


# The config's builder, its metric, the supervised steps and the warm start's steps.
TASKS = {
    "cifar10": (cifar10, "accuracy/top1", 200, 1000),
    "nuclei": (nuclei, "coco/segm_mAP", 100, 250),
}


@HOOKS.register_module()
class StepClock(Hook):
    """Measures the mean CPU time of a step, with its data loading."""

    def before_train_iter(self, runner: Any, **_: Any) -> None:
        if runner.iter == 1:
            self.started = time.process_time()
        elif runner.iter:
            runner.step_seconds = (time.process_time() - self.started) / (runner.iter - 1)


def timed(action: Callable[[], Any]) -> tuple[Any, float]:
    started = time.process_time()
    return action(), time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("root", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    make_config, metric, steps, warm_steps = TASKS[args.task]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def train(title: str, length: int, weights: Path | None = None) -> float:
            """Print the score, and return a step's time."""
            cfg = make_config(args.root, folder, title == "resnet18")
            cfg.train_cfg = dict(by_epoch=False, max_iters=length, val_interval=length)
            cfg.param_scheduler = [
                dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
                dict(type="CosineAnnealingLR", by_epoch=False),
            ]
            cfg.default_hooks.checkpoint.update(by_epoch=False, interval=length)
            cfg.update(log_level="ERROR", log_processor=dict(by_epoch=False))
            cfg.randomness.seed = args.seed
            cfg.custom_hooks = [dict(type="StepClock")]  # This also drops EMA: too few steps.
            runner, seconds = timed(
                lambda: mmscformer.train(cfg, work_dir=folder / title, pretrained=weights)
            )
            score = runner.train_loop.metrics[metric]
            print(f"{title}: {score:.3f} after {length} steps, {seconds:.0f} s", flush=True)
            return runner.step_seconds

        step_seconds = train("scratch", steps)
        weights, warm_seconds = timed(
            lambda: mmscformer.warm_start(
                "xxs",
                args.root / "train",
                folder / "start.pth",
                steps=warm_steps,
                seed=args.seed,
                work_dir=folder / "warm_start",
                cfg_options={"log_level": "ERROR"},
            )
        )
        print(f"warm start: {warm_steps} steps, {warm_seconds:.0f} s", flush=True)
        train("warm", steps, weights)
        train("resnet18", steps)
        train("scratch, same time", steps + round(warm_seconds / step_seconds))


if __name__ == "__main__":
    main()
