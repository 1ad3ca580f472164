"""Run a trained detector, segmentor or classifier on pictures."""

import argparse
from typing import Any

from . import arguments

_MAX_PRINTED = 20


def _threshold(text: str) -> float | str:
    try:
        return text if text == "best" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or best, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_checkpoint(parser)
    arguments.add_no_fuse(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    parser.add_argument(
        "--out-dir",
        required=True,
        metavar="DIR",
        help="gets overlays/, labels/ and predictions.json",
    )
    parser.add_argument(
        "--score-threshold",
        type=_threshold,
        default=0.3,
        metavar="S|best",
        help="for detections; best is the one that `report` found; default: 0.3",
    )
    parser.add_argument(
        "--top-k",
        type=arguments.positive_integer,
        default=5,
        metavar="K",
        help="for classifiers; default: 5",
    )
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> int:
    from ..apis.predict import predict

    result = predict(
        args.config,
        args.checkpoint,
        args.inputs,
        args.out_dir,
        device=args.device,
        score_threshold=args.score_threshold,
        top_k=args.top_k,
        fuse=args.fuse,
        cfg_options=arguments.cfg_options(args),
    )
    _print_classes(result.coco)
    failed = f"; {len(result.failures)} inputs failed" if result.failures else ""
    print(f"Wrote predictions for {len(result.coco['images'])} pictures to {args.out_dir}{failed}.")
    return 1 if result.failures else 0


def _print_classes(coco: dict[str, Any]) -> None:
    """A classifier's answers for the first few pictures. predictions.json has them all."""
    for image in coco["images"][:_MAX_PRINTED]:
        answers = [
            f"{record['category_name']} {record['score']:.1%}"
            for record in coco["annotations"]
            if record["image_id"] == image["id"] and "bbox" not in record
        ]
        if answers:
            print(f"{image['file_name']}: {', '.join(answers)}")
