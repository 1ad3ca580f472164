"""Run a trained detector, segmentor or classifier on pictures and videos."""

import argparse
from typing import Any

from ..errors import some_of
from . import arguments

_MAX_PRINTED = 20


def _threshold(text: str) -> float | str:
    try:
        return text if text == "best" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or best, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "a checkpoint or an .onnx file")
    arguments.add_no_fuse(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    parser.add_argument(
        "--out-dir",
        required=True,
        metavar="DIR",
        help="gets overlays/, labels/, videos/ and predictions.json",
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
    parser.add_argument(
        "--tile",
        type=arguments.positive_integer,
        metavar="PX",
        help="predict large pictures in overlapping squares of about the training pictures' size",
    )
    parser.add_argument(
        "--ids-from",
        metavar="FILE",
        help="take the image and category ids of this COCO file, and write coco_results.json too",
    )
    parser.add_argument(
        "--batch-size", type=arguments.positive_integer, metavar="N", help="default: 1; on a GPU 8"
    )
    parser.add_argument(
        "--streams",
        type=arguments.positive_integer,
        metavar="N",
        help="pictures that a CPU works on side by side; default: up to 4",
    )
    arguments.add_amp(parser)
    arguments.add_runtime(parser)
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> int:
    from ..apis.predict import predict
    from ..inference.model_file import is_model

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    # With one file for the model, the second word is an input. A config there is a slip.
    if args.checkpoint and is_model(args.config) and not args.checkpoint.endswith(".py"):
        keywords.update(checkpoint=None, inputs=[args.checkpoint, *args.inputs])
    result = predict(**keywords)
    _print_classes(result.coco)
    done = [f"{len(result.coco['images'])} pictures"] * bool(
        result.coco["images"] or not result.frames
    )
    done += [f"{count:,} frames of {name}" for name, count in result.frames.items()]
    failed = f"; {len(result.failures)} inputs failed" if result.failures else ""
    print(f"Wrote predictions for {some_of(done, 5)} to {args.out_dir}{failed}.")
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
