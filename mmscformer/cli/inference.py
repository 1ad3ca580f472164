"""The commands that use a trained model: predict and export."""

import argparse
from typing import Any

from ..text import format_list, shell_command
from . import arguments

_MAX_PRINTED_IMAGES = 20


def _threshold(text: str) -> float | str:
    try:
        return text if text == "best" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or best, not {text!r}") from None


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "a checkpoint or an .onnx file")
    arguments.add_no_fuse(parser)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files, folders or globs")
    parser.add_argument(
        "--out-dir",
        required=True,
        metavar="DIR",
        help="where to write overlays/, labels/, videos/ and predictions.json",
    )
    parser.add_argument(
        "--score-threshold",
        type=_threshold,
        metavar="S|best",
        help="for detections; best is the one that `report` found; default: 0.3, or with "
        "--ids-from the one that `test` uses",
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
        type=int,
        metavar="PX",
        help="predict in overlapping tiles of about the training images' size, or 0 for never; "
        "default: tile large images if the model was trained on tiles",
    )
    parser.add_argument(
        "--save-labels",
        type=str.lower,
        choices=["coco", "yolo", "voc", "labelme"],
        help="make --out-dir a dataset in this format, to correct and train on",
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
        help="images to process in parallel on a CPU; default: up to 4",
    )
    arguments.add_amp(parser)
    arguments.add_runtime(parser)
    arguments.add_device(parser)


def run_predict_command(args: argparse.Namespace) -> int:
    """Run a trained detector, segmentor or classifier on images and videos."""
    from ..apis.predict import predict
    from ..inference.backend import is_model

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    # If the model is one file, the second argument is an input. A config there is a usage error.
    if args.checkpoint and is_model(args.config) and not args.checkpoint.endswith(".py"):
        keywords.update(checkpoint=None, inputs=[args.checkpoint, *args.inputs])
    result = predict(**keywords)
    _print_classes(result.coco)
    done = [f"{count:,} frames of {name}" for name, count in result.frames.items()]
    if result.coco["images"] or not done:
        done.insert(0, f"{len(result.coco['images'])} images")
    failed = f"; {len(result.failures)} inputs failed" if result.failures else ""
    print(f"Wrote predictions for {format_list(done, 5)} to {args.out_dir}{failed}.")
    return 1 if result.failures else 0


def _print_classes(coco: dict[str, Any]) -> None:
    """Print a classifier's top classes for the first few images. predictions.json has them all."""
    for image in coco["images"][:_MAX_PRINTED_IMAGES]:
        top_classes = [
            f"{record['category_name']} {record['score']:.1%}"
            for record in coco["annotations"]
            if record["image_id"] == image["id"] and "bbox" not in record
        ]
        if top_classes:
            print(f"{image['file_name']}: {', '.join(top_classes)}")


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "a checkpoint")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="an .onnx or .pth file, or .safetensors for the backbone",
    )
    parser.add_argument("--backbone", action="store_true", help="export only the backbone's graph")
    parser.add_argument(
        "--fixed-size",
        type=arguments.size,
        metavar="HxW",
        help="fix the input size, at batch size 1",
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantise the graph, calibrating on the config's data; prints the speed and accuracy",
    )
    arguments.add_runtime(parser, "the runtime that --int8 targets")
    parser.add_argument("--data-root", metavar="DIR", help="for --int8, the config's data folder")


def run_export_command(args: argparse.Namespace) -> None:
    """Write a model as ONNX or as a slim checkpoint, or its backbone's weights."""
    from ..apis.export import export

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    written = export(**keywords)
    print(f"Wrote {written.path} ({written.path.stat().st_size / 1e6:.1f} MB).")
    name = shell_command([written.path])
    usage = f"To use it: mmscformer predict {name} IMAGES --out-dir predictions"
    if written.errors is None or written.metadata is None:
        is_whole_model = written.path.suffix.lower() == ".pth"
        print(usage if is_whole_model else "It holds only the backbone. Use it with --pretrained.")
        return
    side = written.smallest_side
    metadata = written.metadata
    sizes = f"any size from {side}x{side}" if side else "a fixed size"
    batch = "any batch size" if metadata["batches"] else "one image"
    print(f"  Input: pixels, float32 NCHW, RGB from 0 to 255; {batch}, at {sizes}.")
    for step in metadata.get("resizing", ()):
        print(f"  Resize first: {', '.join(f'{key} {value}' for key, value in step.items())}.")
    print(f"  Outputs: {', '.join(written.outputs)}.")
    int8 = written.int8
    if int8:
        print(f"  In int8 for {int8.runtime}, calibrated on {int8.images} training images:")
        for metric, (before, after) in int8.scores.items():
            print(f"    {metric}: {before:.1f} in float32, {after:.1f} in int8.")
        before, after = int8.milliseconds
        print(
            f"    Time: {before:.1f} ms in float32, {after:.1f} in int8 "
            f"({before / after:.2f} times the speed)."
        )
    else:
        for shape, error in written.errors.items():
            print(f"  Checked in ONNX Runtime at {shape}: relative error {error:.1e}.")
    if "not_for_predict" in metadata:
        print(f"predict cannot use it: {metadata['not_for_predict']}.")
    else:
        print(usage)
