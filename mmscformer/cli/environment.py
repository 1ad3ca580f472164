"""The commands that check an installation: demo and env."""

import argparse
from pathlib import Path

from ..compat import enable_ops
from . import arguments
from .arguments import positive_integer

_METRIC_LABELS = {
    "coco/bbox_mAP": "box AP",
    "coco/segm_mAP": "mask AP",
    "coco/segm_mAP_50": "mask AP50",
    "mIoU": "mIoU",
    "aAcc": "pixel accuracy",
}


def add_demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", default="work_dirs/demo", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--iterations", type=positive_integer, metavar="N", help="training steps per model"
    )


def run_demo_command(args: argparse.Namespace) -> None:
    """Train a detector and a segmentor on a small synthetic dataset, and save their predictions."""
    from ..apis.demo import run_demo

    results = run_demo(args.work_dir, args.iterations)
    print("\nOn held-out images:")
    for title, metrics in results.items():
        scores = [
            f"{label} {metrics[key]}" for key, label in _METRIC_LABELS.items() if key in metrics
        ]
        print(f"  {title}: {', '.join(scores) or 'nothing was detected'}")
    print("The predictions are drawn in:")
    for folder in sorted(Path(args.work_dir).glob("*/predictions")):
        print(f"  {folder}")


def add_env_arguments(parser: argparse.ArgumentParser) -> None:
    change = parser.add_mutually_exclusive_group()
    change.add_argument(
        "--enable-ops",
        action="store_true",
        help="enable the fallback ops for every program in this environment, such as mmdet's tools",
    )
    change.add_argument("--disable-ops", action="store_true", help="undo --enable-ops")
    change.add_argument(
        "--check", action="store_true", help="test the ops, training and fusion, and print a report"
    )
    arguments.add_device(parser)


def run_env_command(args: argparse.Namespace) -> int:
    """Show the versions, the device and which ops are in use."""
    if args.check:
        from ..apis.self_test import check_environment

        report = check_environment(args.device)
        print(report)
        return 1 if report.failed else 0
    if args.enable_ops:
        print(f"Wrote {enable_ops()}. Every program here now finds the fallback ops.")
    elif args.disable_ops:
        print(f"Removed {enable_ops(False)}. Import mmscformer before any toolbox.")
    else:
        from ..apis.env import describe_environment

        for name, value in describe_environment().items():
            print(f"{name:<16}{value}")
    return 0
