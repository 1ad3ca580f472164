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
    for shape, error in written.errors.items():
        print(f"  Checked in ONNX Runtime at {shape}: relative error {error:.1e}.")
    print(
        f"predict cannot use it: {notes['not_for_predict']}." if "not_for_predict" in notes else use
    )
