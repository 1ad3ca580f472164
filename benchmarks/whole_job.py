"""Times `mmscformer predict` from files to written results, interleaving several runs.

    python benchmarks/whole_job.py IMAGES model.pth "model.onnx --runtime openvino" \\
        "mine.py model.pth @../earlier_checkout"

Each run is a string of predict's arguments. With @FOLDER it uses the package in that checkout. The
throughput is computed from the overlays' modification times, skipping the first few.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import arguments_and_environment

WARM_UP = 5


def timed(run: str, images: str) -> tuple[float, float]:
    """Return the images per second, and the seconds from the launch to its first result."""
    words, environment = arguments_and_environment(run)
    flags = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
    with tempfile.TemporaryDirectory() as folder:
        arguments = [*words[:flags], images, *words[flags:], "--out-dir", folder]
        # Unlike `python -m`, the script does not look for the package in the current folder.
        command = [Path(sys.executable).with_name("mmscformer"), "predict", *arguments]
        started = time.time()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{run} failed:\n{done.stderr}")
        written = sorted(path.stat().st_mtime for path in Path(folder).glob("overlays/**/*.jpg"))
    if len(written) < 4 * WARM_UP:
        sys.exit(f"Give {4 * WARM_UP} images or more.")
    steady = written[WARM_UP:]
    return (len(steady) - 1) / (steady[-1] - steady[0]), written[0] - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images")
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    rounds = [[timed(run, args.images) for run in args.runs] for _ in range(args.rounds)]
    for run, record in zip(args.runs, zip(*rounds, strict=True), strict=True):
        speeds, waits = zip(*record, strict=True)
        print(
            f"{run}: {statistics.median(speeds):.1f} images/s ({min(speeds):.1f} to "
            f"{max(speeds):.1f}); the first after {statistics.median(waits):.1f} s"
        )


if __name__ == "__main__":
    main()
