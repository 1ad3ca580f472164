"""Train a config."""

import argparse
import shlex
from contextlib import suppress

from . import arguments


def _accumulation(text: str) -> int | str:
    return text if text == "auto" else arguments.positive_integer(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--pretrained",
        metavar="FILE",
        help="backbone weights in place of the config's: starter, a path, URL or "
        "hf://owner/repo/file",
    )
    weights.add_argument(
        "--no-pretrained",
        dest="pretrained",
        action="store_const",
        const=False,
        help="start the backbone from random weights",
    )
    arguments.add_start(parser)
    parser.add_argument(
        "--accumulate",
        type=_accumulation,
        metavar="N|auto",
        help="batches in each update; auto reaches the recipe's total batch",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate by the total batch over the recipe's",
    )
    parser.add_argument("--tensorboard", action="store_true", help="also log for TensorBoard")


def run(args: argparse.Namespace) -> None:
    from ..apis.train import train
    from ..errors import ConfigError
    from ..loading.stored_config import for_predicting
    from ..tasks import task_of

    runner = train(
        args.config,
        pretrained=args.pretrained,
        resume=args.resume,
        restart=args.restart,
        accumulate=args.accumulate,
        amp=args.amp,
        compile=args.compile,
        auto_scale_lr=args.auto_scale_lr,
        tensorboard=args.tensorboard,
        **arguments.job_keywords(args),
    )
    hook = runner.checkpoint_hook
    if runner.rank != 0 or not (hook.last_ckpt or hook.best):
        return
    for metric, (score, path) in hook.best.items():
        print(f"The best checkpoint by {metric} ({score:.4g}) is {path}")
    checkpoint = next((str(path) for _, path in hook.best.values()), hook.last_ckpt)
    # The copy in the work directory has the options applied.
    model = shlex.join([str(runner.config_copy) if args.cfg_options else args.config, checkpoint])
    if task_of(runner.cfg).predict_batch and runner.cfg.get("test_dataloader"):
        with suppress(ConfigError):  # Else the checkpoint needs its config.
            for_predicting(runner.cfg)
            model = shlex.quote(checkpoint)
        print(
            f"To try it on pictures:\n  mmscformer predict {model} PICTURES --out-dir predictions"
        )
    elif runner.cfg.get("test_dataloader"):
        print(f"To score it:\n  mmscformer test {model}")
