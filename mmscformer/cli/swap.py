"""Put our backbone into any mmdet or mmseg config."""

import argparse
import shlex

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a path, or a stock one as mmdet::FOLDER/NAME.py"
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="NEW", help="the .py file to write"
    )
    parser.add_argument(
        "--arch", type=str.lower, choices=arguments.ARCH_NAMES, default="s", help="default: s"
    )
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--pretrained",
        default=True,
        metavar="FILE",
        help="the backbone's weights; default: the starter weights, if the variant has them",
    )
    start.add_argument(
        "--no-pretrained", dest="pretrained", action="store_false", help="start from random weights"
    )
    parser.add_argument("--force", action="store_true", help="replace NEW if it exists")


def run(args: argparse.Namespace) -> None:
    from ..swapping import swap

    written = swap(**arguments.keywords(args))
    print("\n  ".join([f"Wrote {written.path}:", *written.changes]))
    print("It has run on made-up pictures. Next:")
    print(f"  mmscformer train {shlex.quote(str(written.path))}")
