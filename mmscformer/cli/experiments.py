"""The commands for the paper's experiments: benchmark, robustness, table and analyze."""

import argparse
from pathlib import Path
from typing import Any

from ..errors import ConfigError
from . import arguments

# Each flag's dest, type, metavar and help.
_BENCHMARK_LIST_FLAGS: dict[str, tuple[str, Any, str, str]] = {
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
_ROBUSTNESS_DATA_FLAGS = {
    "--imagenet-c": "holds <corruption>/<1..5>/<wnid>/",
    "--imagenet-a": "holds <wnid>/",
    "--imagenet-r": "holds <wnid>/",
    "--imagenet-sketch": "holds <wnid>/",
    "--attack": "ImageNet's val/, to score clean and under FGSM and PGD",
}


def add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="variants such as scformer_m, timm models, configs or checkpoints; "
        "default: every SCFormer and "
        "the models that the paper compares it with, on CUDA also at a batch of 32, in float16 and "
        "with cuda-graphs",
    )
    parser.add_argument(
        "--peers", action="store_true", help="add the models that the paper compares each one with"
    )
    for flag, (name, kind, metavar, help_text) in _BENCHMARK_LIST_FLAGS.items():
        parser.add_argument(
            flag,
            dest=name,
            nargs="+",
            type=kind,
            default=argparse.SUPPRESS,
            metavar=metavar,
            help=help_text,
        )
    arguments.add_device(parser)
    parser.add_argument("--train", action="store_true", help="also time a training step")
    parser.add_argument(
        "--with-cp", action="store_true", help="use gradient checkpointing with --train"
    )
    parser.add_argument(
        "--rounds", type=arguments.positive_integer, default=15, metavar="N", help="default: 15"
    )
    parser.add_argument("--checkpoint", metavar="FILE", help="weights, if MODEL is a single config")
    parser.add_argument(
        "--out-dir", default="work_dirs/benchmark", metavar="DIR", help="default: %(default)s"
    )
    arguments.add_cfg_options(parser)


def run_benchmark_command(args: argparse.Namespace) -> int:
    """Time backbones against comparable models, or time a config's whole model."""
    from ..experiments.benchmark import benchmark

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    report = benchmark(**keywords)
    print(f"{report}\n\nThe JSON and the plot are in {args.out_dir}.")
    return 1 if report.failures else 0


def add_robustness_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint, a config, or a timm model's name"
    )
    parser.add_argument("checkpoint", nargs="?", metavar="CHECKPOINT", help="after a config")
    for flag, help_text in _ROBUSTNESS_DATA_FLAGS.items():
        parser.add_argument(flag, metavar="DIR", help=help_text)
    parser.add_argument(
        "--out",
        metavar="FILE",
        help="default: robustness.json next to a local checkpoint, where `table` looks for it, "
        "or else in the current folder",
    )
    parser.add_argument("--batch-size", type=arguments.positive_integer, default=32, metavar="N")
    parser.add_argument("--workers", type=int, metavar="N", help="default: 8 for a GPU, else 0")
    parser.add_argument("--seed", type=int, default=0, help="for PGD; default: 0")
    arguments.add_device(parser)
    arguments.add_cfg_options(parser)


def run_robustness_command(args: argparse.Namespace) -> None:
    """Score a classifier on ImageNet-C, -A, -R and -Sketch, and under FGSM and PGD."""
    from ..experiments.robustness import score_robustness

    weights = Path(args.checkpoint or args.model)
    folder = weights.parent if weights.is_file() else Path()
    out = args.out or folder / "robustness.json"
    keywords = arguments.keywords(args, out=out, cfg_options=arguments.cfg_options(args))
    print(score_robustness(**keywords))
    print(f"Wrote {out}.")


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work_dirs", nargs="*", metavar="WORK_DIR", help="work directories, or folders of them"
    )
    parser.add_argument(
        "--out", default="tables.md", metavar="FILE", help="also saved as JSON; default: tables.md"
    )
    plan = parser.add_argument_group("planning")
    plan.add_argument("--plan", action="store_true", help="print the commands, as a shell script")
    plan.add_argument(
        "--gpus", type=arguments.positive_integer, default=8, metavar="N", help="default: 8"
    )
    plan.add_argument(
        "--arch",
        nargs="+",
        type=str.lower,
        choices=arguments.SCFORMER_NAMES,
        default=["m", "ml", "l"],
        help="default: m ml l",
    )
    plan.add_argument(
        "--weights",
        choices=["imagenet", "distilled", "starter"],
        default="imagenet",
        help="initial weights for detection and segmentation; default: imagenet, as in the paper",
    )
    plan.add_argument(
        "--images",
        metavar="DIR",
        help="with --weights distilled, the images to distil on; default: data/coco/train2017",
    )


def run_table_command(args: argparse.Namespace) -> None:
    """Print the commands that reproduce the paper's tables, or gather their results."""
    from ..experiments.recipes import plan_table
    from ..experiments.tables import gather_table

    if args.plan == bool(args.work_dirs):
        raise ConfigError("Give either --plan, or the work directories to gather.")
    if args.plan:
        lines = plan_table(args.gpus, args.arch, weights=args.weights, images=args.images)
        print("\n".join(lines))
    else:
        print(gather_table(args.work_dirs, args.out))
        print(f"\nWrote {args.out}, and the same as JSON beside it.")


def add_analyze_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a checkpoint, a config, or a timm model's name"
    )
    parser.add_argument(
        "images",
        nargs="+",
        metavar="IMAGE",
        help="files, folders or globs; after a config, its checkpoint comes first",
    )
    parser.add_argument("--out-dir", default="analysis", metavar="DIR", help="default: analysis")
    parser.add_argument(
        "--compare", nargs="+", default=[], metavar="TIMM", help="timm models to plot alongside it"
    )
    parser.add_argument(
        "--stage",
        dest="stages",
        nargs="+",
        type=int,
        default=[],
        metavar="N",
        help="default: 0 to 3",
    )
    parser.add_argument("--block", type=int, default=-1, metavar="N", help="default: the last")
    parser.add_argument(
        "--figures",
        nargs="+",
        default=[],
        metavar="NAME",
        help="spectrum, mutual_information, tsne, inside_sca, grad_cam; default: all",
    )
    parser.add_argument(
        "--size", type=arguments.positive_integer, default=224, metavar="N", help="default: 224"
    )
    parser.add_argument("--seed", type=int, default=0, help="for t-SNE; default: 0")
    arguments.add_cfg_options(parser)


def run_analyze_command(args: argparse.Namespace) -> None:
    """Plot a backbone's features: spectra, redundancy, t-SNE, SCA's parts and Grad-CAM."""
    from ..experiments.features import analyze
    from ..inference.backend import has_model_suffix
    from ..inference.opening import is_config

    # A misspelt config should not be reported as an unknown timm model.
    has_checkpoint = is_config(args.model) or has_model_suffix(args.images[0])
    checkpoint = args.images.pop(0) if has_checkpoint else None
    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    paths = analyze(checkpoint=checkpoint, **keywords)
    print("\n  ".join(["Wrote these plots, each with its data in an .npz file:", *map(str, paths)]))
