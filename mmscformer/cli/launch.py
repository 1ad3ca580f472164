"""Starts a command's processes for ``--gpus``."""

import argparse
import os
import signal
from collections.abc import Sequence

from ..errors import ConfigError


def process_count(args: argparse.Namespace) -> int:
    """Return how many processes ``--gpus`` asks for, or 1 inside a process that it started."""
    if getattr(args, "gpus", None) is None or "launcher" not in args:
        return 1
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return 1
    if args.launcher is not None:
        raise ConfigError("--gpus starts the processes itself. Leave --launcher out.")
    if args.device == "cpu" and args.gpus != "all":
        return args.gpus
    if args.device not in (None, "cuda"):
        raise ConfigError(
            f"--gpus {args.gpus} cannot be used with --device {args.device}. To select GPUs, "
            "set CUDA_VISIBLE_DEVICES."
        )
    import torch

    from ..device import check_gpu_works

    check_gpu_works()
    visible = torch.cuda.device_count()
    count = visible if args.gpus == "all" else args.gpus
    if not 0 < count <= visible:
        raise ConfigError(
            f"--gpus {args.gpus} was given, and PyTorch sees {visible} GPU(s). Ask for fewer, or "
            "check CUDA_VISIBLE_DEVICES and `mmscformer env`. For CPU processes, add --device cpu."
        )
    return count


def launch(processes: int, argv: Sequence[str]) -> int:
    """Run ``mmscformer ARGV`` under torchrun on this machine, and return its exit status."""
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # How long a stopped job gets to finish its step and save. torchrun's own default is 30 seconds.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "300")
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    settings = run.parse_args([*options, "-m", "mmscformer", *argv])
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
        # Running under nohup. torchrun's own SIGHUP handler would stop the job.
        settings.signals_to_handle = "SIGTERM,SIGINT,SIGQUIT"
    try:
        run.run(settings)
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:  # The child has already printed its error.
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 128 - status
    return 0
