"""Train a config."""

import argparse
import shlex

from ..extras import require
from . import arguments


def _accumulation(text: str) -> int | str:
    return text if text == "auto" else arguments.positive_integer(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    parser.add_argument(
        "--pretrained", metavar="FILE", help="backbone weights: a path, URL or hf://owner/repo/file"
    )
    arguments.add_start(parser)
    parser.add_argument(
        "--accumulate",
        type=_accumulation,
        metavar="N|auto",
        help="batches in each update; auto reaches the recipe's total batch",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate by the total batch over the recipe's",
    )


def run(args: argparse.Namespace) -> None:
    runner = require("mmscformer.jobs").train(
        args.config,
        pretrained=args.pretrained,
        resume=args.resume,
        restart=args.restart,
        accumulate=args.accumulate,
        amp=args.amp,
        compile=args.compile,
        auto_scale_lr=args.auto_scale_lr,
        **arguments.job_keywords(args),
    )
    if runner.rank == 0 and (checkpoint := runner.checkpoint_hook.last_ckpt):
        model = shlex.join([args.config, checkpoint])
        if args.cfg_options:  # The copy in the work directory has them applied.
            model = shlex.join([str(runner.config_copy), checkpoint])
        print(
            f"To try it on pictures:\n  mmscformer predict {model} PICTURES --out-dir predictions"
        )
