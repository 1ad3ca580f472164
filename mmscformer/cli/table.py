"""Print the commands that reproduce the paper's tables, or gather their results."""

import argparse

from ..errors import ConfigError
from . import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "work_dirs", nargs="*", metavar="WORK_DIR", help="work directories, or folders of them"
    )
    parser.add_argument(
        "--out", default="tables.md", metavar="FILE", help="JSON goes beside it; default: tables.md"
    )
    plan = parser.add_argument_group("planning")
    plan.add_argument("--plan", action="store_true", help="print the commands, as a shell script")
    plan.add_argument(
        "--gpus", type=arguments.positive_integer, default=8, metavar="N", help="default: 8"
    )
    plan.add_argument(
        "--arch",
        nargs="+",
        type=str.lower,
        choices=arguments.SCFORMER_NAMES,
        default=["m", "ml", "l"],
        help="default: m ml l",
    )
    plan.add_argument(
        "--weights",
        choices=["imagenet", "starter"],
        default="imagenet",
        help="what the dense runs start from; default: imagenet, as in the paper",
    )


def run(args: argparse.Namespace) -> None:
    from ..reproduction import gather_table, plan_table

    if args.plan == bool(args.work_dirs):
        raise ConfigError("Give either --plan, or the work directories to gather.")
    if args.plan:
        print("\n".join(plan_table(args.gpus, args.arch, weights=args.weights)))
    else:
        print(gather_table(args.work_dirs, args.out))
        print(f"\nWrote {args.out}, and the same as JSON beside it.")
