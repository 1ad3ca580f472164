"""Several processes: starting them on the CPU, and keeping them in agreement."""

import os
import subprocess
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

import torch
from mmengine import dist

from ..errors import ConfigError, UserError

T = TypeVar("T")

_LAUNCHER_VARIABLES = {
    "pytorch": ("RANK", "torchrun or tools/dist_train.sh"),
    "slurm": ("SLURM_PROCID", "srun"),
    "mpi": ("OMPI_COMM_WORLD_LOCAL_RANK", "mpirun"),
}


def check_launcher(launcher: str) -> None:
    if launcher not in _LAUNCHER_VARIABLES:
        raise ConfigError(f"Unknown launcher {launcher!r}. Use none, pytorch, slurm or mpi.")
    variable, starter = _LAUNCHER_VARIABLES[launcher]
    if variable not in os.environ:
        raise ConfigError(
            f"The launcher is {launcher!r}, but {variable} is not set. Start the job with "
            f"{starter}, or leave --launcher out."
        )


def start_cpu_group(launcher: str, dist_cfg: Mapping[str, Any]) -> None:
    """Join the other processes over gloo. mmengine's launchers all assume a GPU."""
    if launcher == "mpi":
        raise ConfigError("The mpi launcher needs GPUs. On CPUs use torchrun or slurm.")
    if launcher == "slurm":
        _translate_slurm_variables(dist_cfg.get("port"))
    timeout = timedelta(seconds=dist_cfg.get("timeout", 1800))
    torch.distributed.init_process_group("gloo", timeout=timeout)


def _translate_slurm_variables(port: int | None) -> None:
    env = os.environ
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_NTASKS"]
    env["LOCAL_RANK"] = env.get("SLURM_LOCALID", "0")
    env["MASTER_PORT"] = str(port or env.get("MASTER_PORT", 29500))
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostname", env["SLURM_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]


def largest_over_ranks(*values: int) -> list[int]:
    """Return each value's maximum over the processes. All of them must call it."""
    if dist.get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values)
    dist.all_reduce(tensor, "max")
    return tensor.tolist()


def on_main_rank(action: Callable[[], T]) -> T:
    """Run ``action`` on rank 0, and give every rank its result or its UserError."""
    outcome: list[Any] = [None, None]
    if dist.is_main_process():
        try:
            outcome[0] = action()
        except UserError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
