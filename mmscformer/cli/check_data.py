"""List every problem in a config's data, count each class, and draw the labels."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_data_root(parser)
    parser.add_argument(
        "--sheet",
        metavar="FILE",
        help="the contact sheet; default: work_dirs/<config name>/labels.jpg",
    )


def run(args: argparse.Namespace) -> int:
    from ..apis.check_data import check_data

    report = check_data(
        args.config,
        data_root=args.data_root,
        sheet=args.sheet,
        cfg_options=arguments.cfg_options(args),
    )
    print(report)
    return 1 if report.errors else 0
