"""Download COCO or ADE20K to where the bundled configs look for it."""

import argparse
import shlex

_CONFIGS = {"coco": "maskrcnn_scformer_m_1x_coco", "ade20k": "fpn_scformer_m_40k_ade20k"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=str.lower, choices=list(_CONFIGS))
    parser.add_argument(
        "--data-root", metavar="DIR", help="default: data/coco or data/ade/ADEChallengeData2016"
    )


def run(args: argparse.Namespace) -> None:
    from ..apis.download import download

    root = download(args.dataset, args.data_root)
    command = ["mmscformer", "train", _CONFIGS[args.dataset]]
    command += ["--data-root", str(root)] if args.data_root else []
    print(f"The dataset in {root} is complete. To train on it:\n  {shlex.join(command)}")
