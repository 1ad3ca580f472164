"""Write a model as ONNX, or its backbone's weights as .safetensors."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_checkpoint(parser)
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="an .onnx or .safetensors file"
    )
    parser.add_argument(
        "--backbone", action="store_true", help="only the backbone's graph; detectors need it"
    )
    parser.add_argument(
        "--fixed-size", type=arguments.size, metavar="HxW", help="one size, at a batch of 1"
    )


def run(args: argparse.Namespace) -> None:
    from ..apis.export import export

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    written = export(**keywords)
    print(f"Wrote {written.path} ({written.path.stat().st_size / 1e6:.1f} MB).")
    if written.errors is None:
        print("It holds the backbone alone, for --pretrained.")
        return
    side = written.smallest_side
    sizes = f"any batch and any size from {side}x{side}" if side else "the one size"
    print(f"  Input: pixels, float32 NCHW, RGB from 0 to 255, at {sizes}.")
    print(f"  Outputs: {', '.join(written.outputs)}.")
    for shape, error in written.errors.items():
        print(f"  Checked in ONNX Runtime at {shape}: relative error {error:.1e}.")
