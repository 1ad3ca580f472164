"""Measures each of our ways to save memory in training, on a CPU, by turning it off alone.

    python benchmarks/cpu_savings.py mine.py --rounds 11

It prints each step's median time and peak tensor memory, relative to a step with every change on.
"""

import argparse
import random
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import median
from unittest.mock import patch

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper

import mmscformer
from mmscformer.apis.init.dry_run import dry_run_model
from mmscformer.backbones import scformer
from mmscformer.cli.arguments import add_cfg_options, cfg_options
from mmscformer.engine.datasets import build_dataset
from mmscformer.inference.measure import peak_memory_mb


def switches(model: torch.nn.Module) -> dict[str, AbstractContextManager]:
    """Return a context that turns off each change that applies to the model."""
    found = {
        "recomputed feed-forwards": patch.object(scformer, "MIN_RECOMPUTED_VALUES", float("inf"))
    }
    if hasattr(model, "roi_head"):
        found["chunked overlaps"] = patch("mmscformer.det.models._MAX_PAIRS", float("inf"))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--data-root")
    parser.add_argument("--rounds", type=int, default=11, help="0 measures memory alone")
    add_cfg_options(parser)
    args = parser.parse_args()
    cfg = mmscformer.load_config(args.config, cfg_options(args), args.data_root)
    with dry_run_model(cfg) as model:
        model.train()
        optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
        dataset, size = build_dataset(cfg.train_dataloader.dataset), cfg.train_dataloader.batch_size

        def step(seed: int) -> float:
            for reseed in (torch.manual_seed, np.random.seed, random.seed):
                reseed(seed)
            start = time.perf_counter()
            samples = [dataset[(7 * seed + i) % len(dataset)] for i in range(size)]
            model.train_step(pseudo_collate(samples), optimizer)
            return time.perf_counter() - start

        step(0)
        contexts = {"nothing": nullcontext(), **switches(model)}
        seconds: dict[str, list[float]] = {name: [] for name in contexts}
        for seed in range(args.rounds):
            for name in random.Random(seed).sample(list(contexts), len(contexts)):
                with contexts[name]:
                    seconds[name].append(step(seed))
        for name, context in contexts.items():
            with context:
                memory = peak_memory_mb(partial(step, 0), torch.device("cpu"))
            ratios = np.divide(seconds[name], seconds["nothing"])
            timing = (
                f"{median(seconds[name]):.2f} s, x{median(ratios):.2f}; " if args.rounds else ""
            )
            print(f"without {name}: {timing}{memory:.0f} MB")


if __name__ == "__main__":
    main()
