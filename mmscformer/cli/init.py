"""Read your own data, and write a config that suits it."""

import argparse
import shlex
from typing import Any

from ..backbones import SCFORMER_VARIANTS
from ..extras import require

_SWITCHES = {
    "--force": "replace the config if it exists",
    "--ignore-exif": "the labels describe the stored pixels, not the picture turned upright",
    "--skip-bad": "leave out pictures with faulty files or labels",
}
_COCO_SWITCHES = {
    "--boxes-from-masks": "take each box from its mask",
    "--crowd-as-objects": "read iscrowd=1 as an ordinary object",
    "--skip-other-classes": "treat categories that are not among the classes as background",
}


def _colour(text: str) -> list[int]:
    parts = text.split(",")
    if len(parts) != 3 or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"expected R,G,B, such as 255,0,0, not {text!r}")
    return [int(part) for part in parts]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    for name, about in (
        ("instance", "Mask R-CNN, from a COCO file"),
        ("boxes", "Faster R-CNN, from a COCO file"),
    ):
        kind = kinds.add_parser(name, help=about, description=about)
        kind.add_argument("--train-ann", required=True, metavar="FILE")
        kind.add_argument("--train-images", required=True, metavar="DIR")
        kind.add_argument("--val-ann", metavar="FILE", help="default: hold out a share")
        kind.add_argument(
            "--val-images", metavar="DIR", help="default: the training pictures' folder"
        )
        _add_common(kind, _SWITCHES | _COCO_SWITCHES)
        kind.set_defaults(masks=name == "instance", function=("det", "init_detector"))

    about = "Semantic FPN, from folders of pictures and masks"
    kind = kinds.add_parser("semantic", help=about, description=about)
    kind.add_argument("--train-images", required=True, metavar="DIR")
    kind.add_argument("--train-masks", required=True, metavar="DIR")
    kind.add_argument("--val-images", metavar="DIR", help="default: hold out a share")
    kind.add_argument("--val-masks", metavar="DIR")
    _add_common(kind, _SWITCHES | {"--reduce-zero-label": "0 means 'ignore'; classes count from 1"})
    kind.add_argument(
        "--values", nargs="+", type=int, metavar="N", help="each class's value in the masks"
    )
    kind.add_argument(
        "--palette",
        dest="colours",
        nargs="+",
        type=_colour,
        metavar="R,G,B",
        help="each class's colour",
    )
    kind.set_defaults(function=("seg", "init_segmentor"))


def _add_common(parser: argparse.ArgumentParser, switches: dict[str, str]) -> None:
    parser.add_argument(
        "-o", "--output", required=True, metavar="CONFIG", help="the .py file to write"
    )
    parser.add_argument(
        "--arch", default="s", type=str.lower, choices=SCFORMER_VARIANTS, help="default: s"
    )
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="the names, in label order")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="what to plan for; default: this machine"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="for the held-out share and for training"
    )
    for flag, about in switches.items():
        parser.add_argument(flag, action="store_true", help=about)


def run(args: argparse.Namespace) -> None:
    keywords: dict[str, Any] = {k: v for k, v in vars(args).items() if k not in ("command", "kind")}
    package, function = keywords.pop("function")
    written = getattr(require(f"mmscformer.{package}.init"), function)(**keywords)
    for note in written.notes:
        print(f"note: {note}")
    print("\n  ".join([f"Wrote {written.path}:", *written.choices]))
    config = shlex.quote(str(written.path))
    print(f"To see the labels as they were read:\n  mmscformer check-data {config}")
    weights = shlex.quote(str(written.path.with_name(f"{written.path.stem}_start.pth")))
    print(
        "With few labels, learn from a public model first; add any unlabelled folders:\n"
        f"  mmscformer warm-start --arch {args.arch} --images {config} -o {weights}\n"
        f"  mmscformer train {config} --pretrained {weights}"
    )
    print(f"Next, from random weights:\n  mmscformer train {config}")
