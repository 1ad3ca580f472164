"""Make starting weights from unlabelled pictures and a public teacher."""

import argparse
import shlex

from ..data.log import is_main_process
from . import arguments

_NUMBERS = {
    "--steps": "default: 1000 on a CPU, 5000 on a GPU",
    "--batch-size": "crops a process and step; default: 16 on a CPU, 64 on a GPU",
    "--crop-size": "what the crops grow to; default: 128 on a CPU, 224 on a GPU, or less "
    "for tiny pictures",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, type=str.lower, choices=arguments.ARCH_NAMES)
    parser.add_argument(
        "--images",
        required=True,
        nargs="+",
        action="extend",
        metavar="DIR",
        help="folders, files or globs; a config (.py) stands for its training pictures",
    )
    parser.add_argument(
        "--from",
        dest="grow_from",
        metavar="ARCH|FILE",
        help="widen and deepen a smaller SCFormer: a variant's starter weights, or a checkpoint",
    )
    parser.add_argument(
        "--shares",
        nargs="+",
        type=float,
        metavar="N",
        help="for each of --images, its part of the crops; default: every picture is equal",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="the .pth or .safetensors to write"
    )
    parser.add_argument(
        "--teacher",
        default=argparse.SUPPRESS,
        help="a timm name, a folder downloaded from the hub, or NAME=FILE; "
        "default: resnet18.a1_in1k",
    )
    for flag, about in _NUMBERS.items():
        parser.add_argument(flag, type=arguments.positive_integer, metavar="N", help=about)
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument("--float16", action="store_true", help="store it in half the space")
    parser.add_argument("--int8", action="store_true", help="store it in about a quarter")
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/warm_start_<name>")
    arguments.add_start(parser)
    arguments.add_launcher(parser)
    arguments.add_device(parser)
    arguments.add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    from ..pretraining import warm_start

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    del keywords["gpus"]  # Its processes have been started.
    path = warm_start(**keywords)
    if is_main_process():
        weights = shlex.quote(str(path))
        print(f"Wrote {path}. Next:\n  mmscformer train CONFIG --pretrained {weights}")
