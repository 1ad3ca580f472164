"""Show the versions, the device and which ops are in use."""

import argparse

from ..compat.start_up import enable_ops
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    change = parser.add_mutually_exclusive_group()
    change.add_argument(
        "--enable-ops",
        action="store_true",
        help="give the fallback ops to every program in this environment, such as mmdet's tools",
    )
    change.add_argument("--disable-ops", action="store_true", help="undo --enable-ops")
    change.add_argument(
        "--check", action="store_true", help="try the ops, training and fusing, and print a report"
    )
    arguments.add_device(parser)


def run(args: argparse.Namespace) -> int:
    if args.check:
        from ..checkup import check_environment

        print(report := check_environment(args.device))
        return 1 if report.failed else 0
    if args.enable_ops:
        print(f"Wrote {enable_ops()}. Every program here now finds the fallback ops.")
    elif args.disable_ops:
        print(f"{enable_ops(False)} is gone. Import mmscformer before any toolbox.")
    else:
        from ..apis.env import describe_environment

        for name, value in describe_environment().items():
            print(f"{name:<16}{value}")
    return 0
