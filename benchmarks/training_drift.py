"""Measures what the first steps of Mask R-CNN's training do to a backbone's features.

    python benchmarks/training_drift.py data/coco_sample l=starter l=start.pth --device cuda --amp

It trains maskrcnn_scformer_ARCH_1x_coco from each ARCH=WEIGHTS, with the config's own optimiser and
warm-up, on batches of 2 with no accumulation and no validation. At that size the backbone keeps its
BatchNorm statistics. It prints the score of box_probe.py before and after.
"""

import argparse
import tempfile

from box_probe import box_accuracy
from probing import MEAN, STD, load_features, probe_parser

import mmscformer
from mmscformer.checkpoint.load_timm import Normalised
from mmscformer.engine.config import load_config
from mmscformer.engine.runner_utils import bare_model


def trained_backbone(name: str, args: argparse.Namespace) -> Normalised:
    """Train Mask R-CNN from ARCH=WEIGHTS, and return its backbone as ``load_features`` would."""
    arch, _, weights = name.partition("=")
    cfg = load_config(f"maskrcnn_scformer_{arch}_1x_coco", data_root=args.root)
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=args.steps)
    cfg.train_dataloader.sampler.type = "InfiniteSampler"
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    # The schedule's other part is the decay, which would begin after eight epochs of COCO.
    warm_up, _ = cfg.param_scheduler
    cfg.param_scheduler = None if args.no_warm_up else [warm_up]
    cfg.default_hooks.checkpoint.update(by_epoch=False, interval=args.steps)
    cfg.log_processor.by_epoch = False
    cfg.randomness = dict(seed=args.seed)
    if args.scale:
        for transform in cfg.train_dataloader.dataset.pipeline:
            if transform.type == "Resize":
                transform.scale = tuple(args.scale)
    with tempfile.TemporaryDirectory() as work_dir:
        runner = mmscformer.train(
            cfg,
            work_dir=work_dir,
            pretrained=False if weights == "random" else weights,
            accumulate=1,
            amp=args.amp,
            device=args.device,
        )
    return Normalised(bare_model(runner).backbone.eval(), MEAN, STD).to(args.device)


def main() -> None:
    parser = probe_parser(__doc__, "holds annotations/, train2017/ and val2017/")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--amp", action="store_true")
    parser.add_argument("--no-warm-up", action="store_true", help="use the full learning rate")
    parser.add_argument("--scale", type=int, nargs=2, help="in place of 1333 800")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name in args.models:
        before = box_accuracy(load_features(name, args.device), args.root)
        after = box_accuracy(trained_backbone(name, args), args.root)
        print(f"{name}: {before:.1f} before, {after:.1f} after {args.steps} steps", flush=True)


if __name__ == "__main__":
    main()
