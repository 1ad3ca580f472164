"""Write a page on how a run went, and where its model fails."""

import argparse

from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work_dir", metavar="WORK_DIR", help="the folder that train wrote")
    parser.add_argument("--checkpoint", metavar="FILE", help="default: the best there, or the last")
    parser.add_argument("--config", metavar="CONFIG", help="default: the copy there")
    arguments.add_cfg_options(parser)
    arguments.add_data_root(parser)
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..reporting import report

    written = report(**arguments.keywords(args, cfg_options=arguments.cfg_options(args)))
    for note in written.figures["notes"]:
        print(f"note: {note}")
    print(f"Wrote {written.path}")
