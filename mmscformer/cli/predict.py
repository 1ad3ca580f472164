"""Run a trained detector or segmentor on pictures."""

import argparse

from ..extras import require
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a path, URL or hf://owner/repo/file"
    )
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    parser.add_argument(
        "--out-dir",
        required=True,
        metavar="DIR",
        help="gets overlays/, labels/ and predictions.json",
    )
    parser.add_argument(
        "--score-threshold",
        type=float,
        default=0.3,
        metavar="S",
        help="for detections; default: 0.3",
    )
    parser.add_argument("--device", help="default: a GPU if there is one, else cpu")


def run(args: argparse.Namespace) -> int:
    result = require("mmscformer.predicting").predict(
        args.config,
        args.checkpoint,
        args.inputs,
        args.out_dir,
        device=args.device,
        score_threshold=args.score_threshold,
        cfg_options=arguments.cfg_options(args),
    )
    failed = f"; {len(result.failures)} inputs failed" if result.failures else ""
    print(f"Wrote predictions for {len(result.coco['images'])} pictures to {args.out_dir}{failed}.")
    return 1 if result.failures else 0
