"""Write a model as ONNX or as a slim checkpoint, or its backbone's weights."""

import argparse
import shlex

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser, "a checkpoint")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="an .onnx or .pth file, or .safetensors for the backbone",
    )
    parser.add_argument("--backbone", action="store_true", help="only the backbone's graph")
    parser.add_argument(
        "--fixed-size", type=arguments.size, metavar="HxW", help="one size, at a batch of 1"
    )
    parser.add_argument(
        "--int8",
        action="store_true",
        help="a faster graph, calibrated on the config's data; prints what it gains and loses",
    )
    arguments.add_runtime(parser, "what --int8 makes the graph for")
    parser.add_argument("--data-root", metavar="DIR", help="for --int8, the config's data folder")


def run(args: argparse.Namespace) -> None:
    from ..apis.export import export

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    written = export(**keywords)
    print(f"Wrote {written.path} ({written.path.stat().st_size / 1e6:.1f} MB).")
    name = shlex.quote(str(written.path))
    use = f"To use it: mmscformer predict {name} PICTURES --out-dir predictions"
    if written.errors is None or written.metadata is None:
        is_whole = written.path.suffix.lower() == ".pth"
        print(use if is_whole else "It holds the backbone alone, for --pretrained.")
        return
    side, notes = written.smallest_side, written.metadata
    sizes = f"any size from {side}x{side}" if side else "the one size"
    batch = "any batch" if notes["batches"] else "one picture"
    print(f"  Input: pixels, float32 NCHW, RGB from 0 to 255; {batch}, at {sizes}.")
    for step in notes.get("resizing", ()):
        print(f"  Resize first: {', '.join(f'{key} {value}' for key, value in step.items())}.")
    print(f"  Outputs: {', '.join(written.outputs)}.")
    if trial := written.int8:
        print(f"  In int8 for {trial.runtime}, calibrated on {trial.pictures} training pictures:")
        for metric, (before, after) in trial.scores.items():
            print(f"    {metric}: {before:.1f} in float32, {after:.1f} in int8.")
        before, after = trial.milliseconds
        print(
            f"    Time: {before:.1f} ms in float32, {after:.1f} in int8 "
            f"({before / after:.2f} times the speed)."
        )
    else:
        for shape, error in written.errors.items():
            print(f"  Checked in ONNX Runtime at {shape}: relative error {error:.1e}.")
    print(
        f"predict cannot use it: {notes['not_for_predict']}." if "not_for_predict" in notes else use
    )
