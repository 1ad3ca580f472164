"""The commands that write and check configs: init, swap and check-data."""

import argparse
from dataclasses import fields
from functools import partial
from typing import Any

from ..text import shell_command
from . import arguments

_SWITCHES = {
    "--force": "replace the config if it exists",
    "--ignore-exif": "ignore EXIF orientation; the labels describe the stored pixels",
    "--skip-bad": "skip images with invalid files or labels",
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


def _value_or_colour(text: str) -> int | list[int]:
    return int(text) if text.isdecimal() else _colour(text)


class _StoreOnce(argparse.Action):
    """Refuses a repeated flag. argparse would keep the last value and silently drop the others."""

    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (None, value):
            parser.error(
                f"{flag} is given twice, but takes one value. To train on several datasets, merge "
                "them, or list them in a ConcatDataset in the config."
            )
        setattr(namespace, self.dest, value)


def add_init_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)
    for name, model in (("instance", "Mask R-CNN"), ("boxes", "Faster R-CNN")):
        help_text = f"{model}, from labels such as COCO, YOLO or Pascal VOC"
        kind = kinds.add_parser(name, help=help_text, description=help_text)
        add_path = partial(kind.add_argument, action=_StoreOnce)
        add_path("--data", metavar="PATH", help="an exported dataset's folder, or its data.yaml")
        arguments.add_format(kind, "the label format to read, if the folder holds several")
        add_path("--train-ann", metavar="FILE", help="a COCO file, in place of --data")
        add_path("--train-images", metavar="DIR")
        add_path("--val-ann", metavar="FILE", help="default: hold out some training images")
        add_path("--val-images", metavar="DIR", help="default: the training images' folder")
        arguments.add_columns(kind)
        _add_init_options(kind, _SWITCHES | _COCO_SWITCHES)
        kind.set_defaults(masks=name == "instance")

    help_text = "A classifier, from one folder per class or a CSV file"
    kind = kinds.add_parser("classes", help=help_text, description=help_text)
    kind.add_argument(
        "--data",
        action=_StoreOnce,
        required=True,
        metavar="DIR",
        help="holds the class folders, either directly or under train/ and val/",
    )
    arguments.add_columns(kind)
    _add_init_options(kind, _SWITCHES)

    help_text = "Semantic FPN, from masks or polygons"
    kind = kinds.add_parser("semantic", help=help_text, description=help_text)
    add_path = partial(kind.add_argument, action=_StoreOnce)
    add_path("--data", metavar="PATH", help="holds the images with their masks or polygons")
    arguments.add_format(kind, "read the polygons of this label format, even if there are masks")
    add_path("--train-images", metavar="DIR", help="in place of --data")
    add_path("--train-masks", metavar="DIR")
    add_path("--val-images", metavar="DIR", help="default: hold out some training images")
    add_path("--val-masks", metavar="DIR")
    _add_init_options(
        kind, _SWITCHES | {"--reduce-zero-label": "0 means 'ignore'; classes count from 1"}
    )
    kind.add_argument(
        "--ignore",
        dest="ignored",
        nargs="+",
        action="extend",
        type=_value_or_colour,
        metavar="V",
        help="mask values, or R,G,B colours, to ignore in training and evaluation",
    )
    kind.add_argument(
        "--values",
        nargs="+",
        action="extend",
        type=int,
        metavar="N",
        help="each class's value in the masks",
    )
    kind.add_argument(
        "--threshold",
        type=arguments.positive_integer,
        metavar="N",
        help="for two classes: the second has this value or more",
    )
    kind.add_argument(
        "--palette",
        dest="colours",
        nargs="+",
        action="extend",
        type=_colour,
        metavar="R,G,B",
        help="each class's colour",
    )


def _add_init_options(parser: argparse.ArgumentParser, switches: dict[str, str]) -> None:
    parser.add_argument(
        "-o", "--output", required=True, metavar="CONFIG", help="the .py file to write"
    )
    parser.add_argument(
        "--arch",
        type=str.lower,
        choices=arguments.SCFORMER_NAMES,
        help="default: s, or that of --from",
    )
    parser.add_argument(
        "--classes", nargs="+", action="extend", metavar="NAME", help="class names, in label order"
    )
    parser.add_argument(
        "--size",
        type=arguments.positive_integer,
        metavar="PX",
        help="the long side of the model's input; default: chosen from the data",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--epochs", type=float, metavar="N", help="passes over the images")
    length.add_argument(
        "--minutes", type=float, metavar="M", help="how long training may take on this machine"
    )
    parser.add_argument(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="flip training images; default: yes, unless the class names suggest left and right",
    )
    parser.add_argument(
        "--no-pretrained",
        dest="pretrained",
        action="store_false",
        help="start from random weights, not the starter weights",
    )
    parser.add_argument(
        "--from",
        dest="from_checkpoint",
        metavar="CHECKPOINT",
        help="continue from a trained model, or start from a backbone's weights",
    )
    parser.add_argument(
        "--heads-from",
        metavar="CHECKPOINT",
        help="load the matching neck and head weights from a model with any backbone",
    )
    parser.add_argument(
        "--no-timing",
        dest="timing",
        action="store_false",
        help="skip the dry run that estimates the training time",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], help="the device to plan for; default: this machine"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="for the validation split and for training"
    )
    for flag, help_text in switches.items():
        parser.add_argument(flag, action="store_true", help=help_text)


def _data_class(kind: str) -> type:
    if kind == "semantic":
        from ..apis.init.segmentor import SegmentationData

        return SegmentationData
    if kind == "classes":
        from ..apis.init.classifier import ClassificationData

        return ClassificationData
    from ..apis.init.detector import DetectionData

    return DetectionData


def run_init_command(args: argparse.Namespace) -> None:
    """Read your own data, and write a config that suits it."""
    from ..apis.init import init_config

    options = arguments.keywords(args)
    data_class = _data_class(options.pop("kind"))
    data = data_class(**{field.name: options.pop(field.name) for field in fields(data_class)})
    written = init_config(data=data, **options)
    for note in written.notes:
        print(f"note: {note}")
    print("\n  ".join([f"Wrote {written.path}:", *written.choices]))
    config = shell_command([written.path])
    print(f"To see the labels as they were read:\n  mmscformer check-data {config}")
    if written.starts_at_random:
        weights = shell_command([written.path.with_name(f"{written.path.stem}_start.pth")])
        print(
            "With few labels, distil a public model first. --images takes unlabelled folders too:\n"
            f"  mmscformer warm-start --arch {args.arch or 's'} --images {config} -o {weights}\n"
            f"Then run this init again, with --from {weights} --force."
        )
    print(f"Next:\n  mmscformer train {config}")


def add_swap_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a path, or a stock config as mmdet::FOLDER/NAME.py"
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


def run_swap_command(args: argparse.Namespace) -> None:
    """Replace the backbone of an mmdet or mmseg config with SCFormer or iFormer."""
    from ..apis.swap import swap

    written = swap(**arguments.keywords(args))
    print("\n  ".join([f"Wrote {written.path}:", *written.changes]))
    print("It passed a smoke test on dummy images. Next:")
    print(f"  mmscformer train {shell_command([written.path])}")


def add_check_data_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_data_root(parser)
    parser.add_argument(
        "--sheet",
        metavar="FILE",
        help="where to draw sample labels; default: work_dirs/<config name>/labels.jpg",
    )


def run_check_data_command(args: argparse.Namespace) -> int:
    """List every problem in a config's data, count each class, and draw the labels."""
    from ..apis.check_data import check_data

    report = check_data(
        args.config,
        data_root=args.data_root,
        sheet=args.sheet,
        cfg_options=arguments.cfg_options(args),
    )
    print(report)
    return 1 if report.errors else 0
