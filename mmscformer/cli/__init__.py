"""The ``mmscformer`` command. Each subcommand is a module with ``add_arguments`` and ``run``.

``run`` imports what it calls, so that ``--help`` and the other commands need none of its packages.
"""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from ..errors import UserError
from ..extras import missing_packages_explained
from ..version import __version__
from . import (
    analyze,
    arguments,
    benchmark,
    check_data,
    demo,
    download,
    env,
    export,
    init,
    predict,
    report,
    robustness,
    swap,
    table,
    test,
    train,
    warm_start,
)
from .launch import launch, process_count
from .mistakes import blame_options
from .process import command_process

_COMMANDS = {
    "init": init,
    "swap": swap,
    "check-data": check_data,
    "warm-start": warm_start,
    "download": download,
    "train": train,
    "test": test,
    "report": report,
    "predict": predict,
    "export": export,
    "benchmark": benchmark,
    "robustness": robustness,
    "table": table,
    "analyze": analyze,
    "demo": demo,
    "env": env,
}


def build_parser() -> argparse.ArgumentParser:
    parser = arguments.Parser(
        prog="mmscformer", description="Train and use the SCFormer backbone with OpenMMLab."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. MMSCFORMER_DEBUG=1 keeps tracebacks."""
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser().parse_args(argv)
    arguments.expand_homes(args)
    try:
        with command_process(), missing_packages_explained():
            if (processes := process_count(args)) > 1:
                return launch(processes, argv)
            return _COMMANDS[args.command].run(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("MMSCFORMER_DEBUG"):
            raise
        is_explained, options = (
            isinstance(error, UserError | OSError),
            vars(args).get("cfg_options"),
        )
        if (message := error if is_explained else blame_options(error, options or [])) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
