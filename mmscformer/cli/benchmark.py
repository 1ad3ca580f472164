"""Time backbones beside their peers, or a config's whole model."""

import argparse
from typing import Any

from . import arguments

_LISTS: dict[str, tuple[str, Any, str, str]] = {
    "--size": ("sizes", arguments.size, "N|HxW", "default: the paper's for each variant, or 512"),
    "--batch": ("batches", arguments.positive_integer, "N", "default: 1"),
    "--dtype": ("dtypes", str, "DTYPE", "float32 (the default), float16, bfloat16"),
    "--runtime": (
        "runtimes",
        str,
        "NAME",
        "eager (the default), plain, compile; on a CPU onnxruntime, openvino; on CUDA "
        "cuda-graphs, compile-graphs",
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="scformer_m and so on, timm models and configs; default: every SCFormer and its peers",
    )
    parser.add_argument("--peers", action="store_true", help="add the paper's peers of each")
    for flag, (name, kind, metavar, about) in _LISTS.items():
        parser.add_argument(
            flag,
            dest=name,
            nargs="+",
            type=kind,
            default=argparse.SUPPRESS,
            metavar=metavar,
            help=about,
        )
    arguments.add_device(parser)
    parser.add_argument("--train", action="store_true", help="also time a training step")
    parser.add_argument("--with-cp", action="store_true", help="recompute activations in it")
    parser.add_argument(
        "--rounds", type=arguments.positive_integer, default=15, metavar="N", help="default: 15"
    )
    parser.add_argument("--checkpoint", metavar="FILE", help="weights for the one config")
    parser.add_argument(
        "--out-dir", default="work_dirs/benchmark", metavar="DIR", help="default: %(default)s"
    )
    arguments.add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    from ..benchmarking import benchmark

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    report = benchmark(**keywords)
    print(f"{report}\n\nThe JSON and the plot are in {args.out_dir}.")
    return 1 if report.failures else 0
