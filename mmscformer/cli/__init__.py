"""The ``mmscformer`` command.

Each subcommand has one function that adds its arguments and one that runs it. The latter imports
its dependencies lazily, so that ``--help`` and the other commands work without them.
"""

import argparse
import atexit
import gc
import io
import os
import re
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ..errors import UserError
from ..extras import explain_missing_packages
from ..version import __version__
from . import arguments, configs, environment, experiments, inference, training
from .launch import launch, process_count

_COMMANDS = {
    "init": (configs.add_init_arguments, configs.run_init_command),
    "swap": (configs.add_swap_arguments, configs.run_swap_command),
    "check-data": (configs.add_check_data_arguments, configs.run_check_data_command),
    "warm-start": (training.add_warm_start_arguments, training.run_warm_start_command),
    "download": (training.add_download_arguments, training.run_download_command),
    "train": (training.add_train_arguments, training.run_train_command),
    "test": (training.add_test_arguments, training.run_test_command),
    "report": (training.add_report_arguments, training.run_report_command),
    "predict": (inference.add_predict_arguments, inference.run_predict_command),
    "export": (inference.add_export_arguments, inference.run_export_command),
    "benchmark": (experiments.add_benchmark_arguments, experiments.run_benchmark_command),
    "robustness": (experiments.add_robustness_arguments, experiments.run_robustness_command),
    "table": (experiments.add_table_arguments, experiments.run_table_command),
    "analyze": (experiments.add_analyze_arguments, experiments.run_analyze_command),
    "demo": (environment.add_demo_arguments, environment.run_demo_command),
    "env": (environment.add_env_arguments, environment.run_env_command),
}

# Warnings that PyTorch and OpenMMLab raise about their own code. A user cannot act on them.
_IGNORED_WARNINGS = (
    "pkg_resources is deprecated",
    "`reduce_zero_label` will be deprecated",
    "``build_loss`` would be deprecated",
    "Default ``avg_non_ignore`` is False",
    "The draw is False",
    "`torch.cuda.amp.",
    "`torch.jit.",
    "torch.meshgrid: in an upcoming release",
    "Failed to add <class 'mmengine.visualization",
    "Converting a tensor with requires_grad=True to a scalar",
    "DeprecationWarning: .* is deprecated",
    "In MMCV v1.4.4",
    "Multi-processing start method `fork` is different",
    "Setting (OMP|MKL)_NUM_THREADS",
)


def build_parser() -> argparse.ArgumentParser:
    parser = arguments.Parser(
        prog="mmscformer", description="Train and use the SCFormer backbone with OpenMMLab."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (add_arguments, run) in _COMMANDS.items():
        add_arguments(commands.add_parser(name, help=run.__doc__, description=run.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. MMSCFORMER_DEBUG=1 keeps tracebacks."""
    argv = sys.argv[1:] if argv is None else argv
    args = build_parser().parse_args(argv)
    arguments.expand_homes(args)
    try:
        with command_process(), explain_missing_packages():
            processes = process_count(args)
            if processes > 1:
                return launch(processes, argv)
            _, run = _COMMANDS[args.command]
            return run(args) or 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if os.environ.get("MMSCFORMER_DEBUG"):
            raise
        message: str | None = str(error)
        if not isinstance(error, UserError | OSError):
            message = _blame_options(error, getattr(args, "cfg_options", []))
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1


@contextmanager
def command_process() -> Iterator[None]:
    """Set up this process for a command, and leave the process group when the command ends."""
    # Use huge pages for large CPU tensors (docs/speed.md). PyTorch reads this at its first tensor.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # By default OpenMP's idle threads spin 30 times as long, which slows a shared machine.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    for stream in (sys.stdout, sys.stderr):  # On Windows, a pipe would take only one code page.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding=None if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    atexit.register(_skip_last_collection)
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    # Do not leave the group after an error: NCCL would wait for ranks that wait for this one.
    try:
        yield
    except SystemExit:
        _leave_process_group()
        raise
    _leave_process_group()


def _skip_last_collection() -> None:
    """Spare Python the second that it would spend on collecting garbage before it exits."""
    gc.freeze()
    # Triton, which torchvision imports, would then print a page about its "leaked" objects. The
    # command's own messages, and those of its libraries' exit handlers, have all been written.
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _leave_process_group() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def _blame_options(error: Exception, options: Sequence[str]) -> str | None:
    """Return a message that names the ``--cfg-options`` that probably caused ``error``.

    mmengine and the toolboxes validate few values, so a bad one fails only where it is used.
    The result is None unless the error, or the code that raised it, mentions a key or a value.
    """
    lines = traceback.format_exception(error)
    words = set(re.findall(r"\w+", "".join(lines[-3:])))

    def is_mentioned(option: str) -> bool:
        key, _, value = option.partition("=")
        name = key.rpartition(".")[2]
        return (name != "type" and name in words) or (value.isidentifier() and value in words)

    suspects = list(filter(is_mentioned, options))
    if not suspects:
        return None
    with tempfile.NamedTemporaryFile(prefix="mmscformer_", suffix=".txt", delete=False) as file:
        file.write("".join(lines).encode(errors="backslashreplace"))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    # An error from a DataLoader worker holds the worker's traceback, and ends with the message.
    text = str(error).strip().split("\n")[-1 if "DataLoader worker" in str(error) else 0]
    return (
        f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}: "
        f"{text or frame.line}\nThe likely cause is --cfg-options {' or '.join(suspects)}. "
        f"Check that value and the ones that depend on it. The traceback is in {file.name}."
    )
