"""Plot a backbone's features: spectra, redundancy, t-SNE, the inside of an SCA, and Grad-CAM."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="CONFIG", help="a config, or a timm model's name")
    parser.add_argument(
        "images",
        nargs="+",
        metavar="CHECKPOINT IMAGE",
        help="the checkpoint (not for a timm model), then files, folders or globs",
    )
    parser.add_argument("--out-dir", default="analysis", metavar="DIR", help="default: analysis")
    parser.add_argument(
        "--compare", nargs="+", default=[], metavar="TIMM", help="timm models to draw beside it"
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


def run(args: argparse.Namespace) -> None:
    from ..analysis import analyze
    from ..loading.ours_or_timm import names_config

    is_ours = names_config(args.model)
    is_ours |= args.images[0].endswith((".pth", ".safetensors"))  # So a misspelt config is named.
    checkpoint = args.images.pop(0) if is_ours else None
    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    paths = analyze(checkpoint=checkpoint, **keywords)
    print("\n  ".join(["Wrote these, each with its numbers beside it as .npz:", *map(str, paths)]))
