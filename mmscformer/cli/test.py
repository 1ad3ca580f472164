"""Score a checkpoint or an .onnx file on a config's test data."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    arguments.add_checkpoint(parser)
    arguments.add_no_fuse(parser)
    arguments.add_amp(parser)
    arguments.add_runtime(parser)
    parser.add_argument("--out", metavar="FILE", help="write the metrics as flat JSON")
    parser.add_argument("--show-dir", metavar="DIR", help="save a picture of each prediction")
    parser.add_argument("--tta", action="store_true", help="use test-time augmentation")


def run(args: argparse.Namespace) -> None:
    from ..apis.test import test

    test(
        args.config,
        args.checkpoint,
        out=args.out,
        show_dir=args.show_dir,
        tta=args.tta,
        fuse=args.fuse,
        runtime=args.runtime,
        amp=args.amp,
        **arguments.job_keywords(args),
    )
