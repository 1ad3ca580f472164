"""Draw a small data set, train a detector and a segmentor on it, and save their predictions."""

import argparse
from pathlib import Path

from .arguments import positive_integer

_HEADLINES = {
    "coco/bbox_mAP": "box AP",
    "coco/segm_mAP": "mask AP",
    "coco/segm_mAP_50": "mask AP50",
    "mIoU": "mIoU",
    "aAcc": "pixel accuracy",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--work-dir", default="work_dirs/demo", metavar="DIR", help="default: %(default)s"
    )
    parser.add_argument(
        "--iterations", type=positive_integer, metavar="N", help="training steps for each model"
    )


def run(args: argparse.Namespace) -> None:
    from ..demo import run_demo

    results = run_demo(args.work_dir, args.iterations)
    print("\nOn held-out pictures:")
    for title, metrics in results.items():
        scores = [f"{label} {metrics[key]}" for key, label in _HEADLINES.items() if key in metrics]
        print(f"  {title}: {', '.join(scores) or 'nothing was detected'}")
    print("The predictions are drawn in:")
    for folder in sorted(Path(args.work_dir).glob("*/predictions")):
        print(f"  {folder}")
