"""Times `mmscformer train`'s steps, with their loading and logging, interleaving several runs.

    python benchmarks/training_step.py mine.py "mine.py --compile" "mine.py @../earlier_checkout"

Each run is a string of train's arguments. With @FOLDER it uses the package in that checkout.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import Any

from runs import arguments_and_environment

WARM_UP, MARK = 2, "step took"


def serve(arguments: list[str]) -> None:
    """Train, pausing before each step to print the last one's time and wait for a line on stdin."""
    from mmscformer.cli import command_process, main

    started = time.perf_counter()

    def paused_step(*args: Any, **kwargs: Any) -> Any:
        nonlocal started
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(MARK, time.perf_counter() - started, peak, flush=True)
        if not sys.stdin.readline():
            os._exit(0)
        started = time.perf_counter()
        return step(*args, **kwargs)

    with command_process():  # It sets variables that must precede the import of torch.
        from mmengine.model import BaseModel

        step = BaseModel.train_step
        BaseModel.train_step = paused_step
        main(["train", *arguments])


def start(run: str, work_dir: str) -> subprocess.Popen[str]:
    arguments, environment = arguments_and_environment(run)
    command = [sys.executable, __file__, "--serve", *arguments, "--work-dir", work_dir]
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return subprocess.Popen(command, env=environment, **pipes)


def wait_for_step(process: Any) -> list[float]:
    for line in process.stdout:
        if line.startswith(MARK):
            return [float(word) for word in line.split()[-2:]]
    sys.exit("A run ended early. Give fewer --steps, or see its error above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--steps", type=int, default=21)
    parser.add_argument("--busy", type=int, default=0, help="busy processes to run alongside")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        processes: list[Any] = [start(run, f"{folder}/{i}") for i, run in enumerate(args.runs)]
        records = [[wait_for_step(process)] for process in processes]
        for _ in range(args.busy):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        for _ in range(WARM_UP + args.steps):
            for process, record in zip(processes, records, strict=True):
                print(file=process.stdin, flush=True)
                record.append(wait_for_step(process))
        for process in processes:
            process.communicate()
    for run, record in zip(args.runs, records, strict=True):
        seconds = [elapsed for elapsed, _ in record[1 + WARM_UP :]]
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        print(
            f"{run}: {median:.2f} s per step (quartiles {low:.2f} and {high:.2f}); the first began "
            f"after {record[0][0]:.1f} s and took {record[1][0]:.0f} s; peak memory "
            f"{record[-1][1] / 1e9:.1f} GB"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(sys.argv[2:])
    else:
        main()
