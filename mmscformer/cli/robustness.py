"""Score a classifier on ImageNet-C, -A, -R and -Sketch, and under FGSM and PGD."""

import argparse
from pathlib import Path

from . import arguments

_SETS = {
    "--imagenet-c": "holds <corruption>/<1..5>/<wnid>/",
    "--imagenet-a": "holds <wnid>/",
    "--imagenet-r": "holds <wnid>/",
    "--imagenet-sketch": "holds <wnid>/",
    "--attack": "ImageNet's val/, to score as it is and under FGSM and PGD",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="CONFIG", help="a config, or a timm model's name")
    parser.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help="not for a timm model")
    for flag, about in _SETS.items():
        parser.add_argument(flag, metavar="DIR", help=about)
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="default: robustness.json beside a local checkpoint, where `table` looks, else here",
    )
    parser.add_argument("--batch-size", type=arguments.positive_integer, default=32, metavar="N")
    parser.add_argument("--workers", type=int, metavar="N", help="default: 8 for a GPU, else 0")
    parser.add_argument("--seed", type=int, default=0, help="for PGD; default: 0")
    arguments.add_device(parser)
    arguments.add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    from ..robustness import score_robustness

    is_local = args.checkpoint and Path(args.checkpoint).is_file()
    out = args.out or Path(args.checkpoint if is_local else "here").with_name("robustness.json")
    keywords = arguments.keywords(args, out=out, cfg_options=arguments.cfg_options(args))
    print(score_robustness(**keywords))
    print(f"Wrote {out}.")
