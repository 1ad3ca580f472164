"""Times real training steps of a config in each memory layout, interleaved.

python benchmarks/train_step.py configs/maskrcnn_scformer_l_1x_coco.py data/coco
"""

import argparse
import copy
import statistics
import time

import torch
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, init_default_scope
from mmengine.runner import Runner, set_random_seed

NCHW, NHWC = torch.contiguous_format, torch.channels_last
# The layouts of the backbone, and of everything after it.
LAYOUTS = {
    "contiguous": (NCHW, NCHW),
    "channels-last backbone": (NHWC, NCHW),
    "channels-last model": (NHWC, NHWC),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("data_root")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps, after one of warm-up")
    args = parser.parse_args()

    cfg = Config.fromfile(args.config)
    init_default_scope(cfg.default_scope)
    set_random_seed(0)
    cfg.train_dataloader.update(
        num_workers=0, persistent_workers=False, dataset=dict(data_root=args.data_root)
    )
    batch = next(iter(Runner.build_dataloader(cfg.train_dataloader, seed=0)))
    print("pictures:", [tuple(picture.shape) for picture in batch["inputs"]])
    original = revert_sync_batchnorm(MODELS.build(cfg.model)).to(get_device())

    trainers = {}
    for name, (backbone_layout, head_layout) in LAYOUTS.items():
        model = copy.deepcopy(original).to(memory_format=head_layout)
        model.backbone.memory_format = backbone_layout
        trainers[name] = model, build_optim_wrapper(model, cfg.optim_wrapper)

    seconds: dict[str, list[float]] = {name: [] for name in trainers}
    for step in range(args.rounds + 1):
        for name, (model, optimizer) in trainers.items():
            torch.manual_seed(step)
            start = time.perf_counter()
            model.train_step(copy.deepcopy(batch), optimizer)
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
    for name, (_, *timed) in seconds.items():
        print(f"{name}: {statistics.median(timed):.2f} s ({min(timed):.2f} to {max(timed):.2f})")


if __name__ == "__main__":
    main()
