"""Trains one of ``init``'s configs with ImageNet's ResNet-18 in place of our backbone.

    python benchmarks/resnet_peer.py CONFIG WORK_DIR

The data, heads, optimiser, precision and frozen layers stay the same. It gets as many steps as fit
into the config's own training time, found by timing both models interleaved. To resume a stopped
run, pass the number that it printed as --steps.
"""

import argparse
import math
import time
from collections.abc import Callable, Sequence
from statistics import median

import timm
import torch
from mmengine.config import Config
from mmengine.registry import MODELS
from torch import Tensor, nn

import mmscformer
from mmscformer.apis.init.dry_run import dry_run_model, training_step
from mmscformer.cli import command_process

WIDTHS = (64, 128, 256, 512)


@MODELS.register_module()
class PeerResNet18(nn.Module):
    def __init__(
        self, stages: Sequence[int], frozen_stages: int = -1, norm_eval: bool = False
    ) -> None:
        super().__init__()
        levels = [stage + 1 for stage in stages]  # timm counts the stem too.
        self.net = timm.create_model(
            "resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=levels
        ).to(memory_format=torch.channels_last)
        stem = nn.Sequential(self.net.conv1, self.net.bn1)
        parts = [stem, *(getattr(self.net, f"layer{stage}") for stage in range(1, 5))]
        frozen = [part.requires_grad_(False) for part in parts[: frozen_stages + 1]]
        self.with_fixed_norms = parts if norm_eval else frozen

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.net(x.contiguous(memory_format=torch.channels_last)))

    def train(self, mode: bool = True) -> "PeerResNet18":
        super().train(mode)
        for part in self.with_fixed_norms:
            part.eval()
        return self


def seconds(step: Callable[[], None]) -> float:
    started = time.process_time()
    for _ in range(4):  # Steps differ in cost when Muon staggers its work across them.
        step()
    return time.process_time() - started


def steps_in_equal_time(ours: Config, peer: Config) -> int:
    with dry_run_model(ours) as first, dry_run_model(peer) as second:
        steps = training_step(first, ours), training_step(second, peer)
        ratios = [seconds(steps[0]) / seconds(steps[1]) for _ in range(6)][1:]
    return math.ceil(ours.train_cfg.max_iters * median(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("work_dir")
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    cfg = mmscformer.load_config(args.config)
    kept = {k: v for k, v in cfg.model.backbone.items() if k in ("frozen_stages", "norm_eval")}
    stages = cfg.model.backbone.get("out_indices", (0, 1, 2, 3))
    cfg.model.backbone = dict(type="PeerResNet18", stages=stages, **kept)
    if "head" in cfg.model:
        cfg.model.head.in_channels = sum(WIDTHS[stage] for stage in stages)
    else:
        cfg.model.neck.in_channels = [WIDTHS[stage] for stage in stages]
    steps = args.steps or steps_in_equal_time(mmscformer.load_config(args.config), cfg)
    print(f"ResNet-18 gets {steps} steps, for {cfg.train_cfg.max_iters} of ours.", flush=True)
    stretch = steps / cfg.train_cfg.max_iters
    interval = math.ceil(stretch * cfg.train_cfg.val_interval)
    cfg.train_cfg.update(max_iters=steps, val_interval=interval)
    cfg.default_hooks.checkpoint.interval = interval
    cfg.param_scheduler[0].end = max(2, round(stretch * cfg.param_scheduler[0].end))
    mmscformer.train(cfg, work_dir=args.work_dir, resume=True)


if __name__ == "__main__":
    with command_process():  # Enables huge pages, as `mmscformer train` does.
        main()
