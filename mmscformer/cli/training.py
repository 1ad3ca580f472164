"""The commands around a training run: download, warm-start, train, test and report."""

import argparse
from contextlib import suppress

from ..console import is_main_process
from ..errors import ConfigError
from ..extras import gc_disabled
from ..text import shell_command
from . import arguments

_CONFIG_BY_DATASET = {"coco": "maskrcnn_scformer_m_1x_coco", "ade20k": "fpn_scformer_m_40k_ade20k"}
_WARM_START_INTEGER_FLAGS = {
    "--steps": "default: 1000 on a CPU, 5000 on a GPU",
    "--batch-size": "crops per process and step; default: 16 on a CPU, 64 on a GPU",
    "--crop-size": "the final crop size; default: 128 on a CPU, 224 on a GPU, or less "
    "for tiny images",
}


def add_download_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", type=str.lower, choices=list(_CONFIG_BY_DATASET))
    parser.add_argument(
        "--data-root", metavar="DIR", help="default: data/coco or data/ade/ADEChallengeData2016"
    )


def run_download_command(args: argparse.Namespace) -> None:
    """Download COCO or ADE20K to where the bundled configs look for it."""
    from ..apis.download import download

    root = download(args.dataset, args.data_root)
    command = ["mmscformer", "train", _CONFIG_BY_DATASET[args.dataset]]
    if args.data_root:
        command += ["--data-root", str(root)]
    print(f"The dataset in {root} is complete. To train on it:\n  {shell_command(command)}")


def add_warm_start_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, type=str.lower, choices=arguments.ARCH_NAMES)
    parser.add_argument(
        "--images",
        required=True,
        nargs="+",
        action="extend",
        metavar="DIR",
        help="folders, files or globs; a config (.py) stands for its training images",
    )
    parser.add_argument(
        "--from",
        dest="grow_from",
        metavar="ARCH|FILE",
        help="start from a smaller or larger SCFormer: a variant's name, or a checkpoint",
    )
    parser.add_argument(
        "--shares",
        nargs="+",
        type=float,
        metavar="N",
        help="the fraction of crops from each of --images; default: sample all images equally",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="the .pth or .safetensors to write"
    )
    parser.add_argument(
        "--teacher",
        default=argparse.SUPPRESS,
        help="a timm name, a folder downloaded from the hub, or NAME=FILE; "
        "default: the ConvNeXt (T, Pico or Atto) that suits --arch or that taught --from; "
        "for iFormer, resnet18.a1_in1k",
    )
    for flag, help_text in _WARM_START_INTEGER_FLAGS.items():
        parser.add_argument(flag, type=arguments.positive_integer, metavar="N", help=help_text)
    parser.add_argument("--seed", type=int, default=0, help="default: 0")
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument(
        "--float16", action="store_true", help="store float16 weights, at half the size"
    )
    parser.add_argument(
        "--int8", action="store_true", help="store int8 weights, at about a quarter of the size"
    )
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/warm_start_<name>")
    arguments.add_training_flags(parser)
    arguments.add_launcher(parser)
    arguments.add_device(parser)
    arguments.add_cfg_options(parser)


def run_warm_start_command(args: argparse.Namespace) -> None:
    """Pretrain a backbone on unlabelled images by distilling a public teacher."""
    from ..pretraining.train import warm_start

    keywords = arguments.keywords(args, cfg_options=arguments.cfg_options(args))
    del keywords["gpus"]  # main() has already started the processes.
    path = warm_start(**keywords)
    if is_main_process():
        weights = shell_command([path])
        print(f"Wrote {path}. Next:\n  mmscformer train CONFIG --pretrained {weights}")


def _accumulation(text: str) -> int | str:
    return text if text == "auto" else arguments.positive_integer(text)


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    parser.add_argument(
        "--backbone",
        metavar="NAME",
        help="train a timm model, such as resnet50, under the config's recipe as a baseline",
    )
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
    arguments.add_training_flags(parser)
    parser.add_argument(
        "--accumulate",
        type=_accumulation,
        metavar="N|auto",
        help="micro-batches per update; auto reaches the recipe's total batch",
    )
    parser.add_argument(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate by the ratio of the total batch size to the recipe's",
    )
    parser.add_argument("--tensorboard", action="store_true", help="also log for TensorBoard")


def run_train_command(args: argparse.Namespace) -> None:
    """Train a config."""
    with gc_disabled():
        from ..apis.train import train
        from ..inference.stored_config import prediction_config
        from ..tasks import PredictionTask, task_of

    runner = train(
        args.config,
        backbone=args.backbone,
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
    is_changed = args.cfg_options or args.backbone
    model = shell_command([str(runner.config_copy) if is_changed else args.config, checkpoint])
    if isinstance(task_of(runner.cfg), PredictionTask) and runner.cfg.get("test_dataloader"):
        with suppress(ConfigError):  # Raised if the checkpoint cannot be used without its config.
            prediction_config(runner.cfg)
            model = shell_command([checkpoint])
        print(f"To try it on images:\n  mmscformer predict {model} IMAGES --out-dir predictions")
    elif runner.cfg.get("test_dataloader"):
        print(f"To score it:\n  mmscformer test {model}")


def add_test_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_job(parser)
    arguments.add_checkpoint(parser)
    arguments.add_no_fuse(parser)
    arguments.add_amp(parser)
    arguments.add_runtime(parser)
    parser.add_argument("--data", metavar="PATH", help="score another dataset, as init reads it")
    arguments.add_format(parser, "the label format of --data, if it holds several")
    arguments.add_columns(parser)
    parser.add_argument(
        "--split",
        metavar="NAME",
        help="train, val or test; default: the config's, or of --data its test or val split",
    )
    parser.add_argument("--out", metavar="FILE", help="write the metrics as flat JSON")
    parser.add_argument("--show-dir", metavar="DIR", help="save an image of each prediction")
    parser.add_argument("--tta", action="store_true", help="use test-time augmentation")


def run_test_command(args: argparse.Namespace) -> None:
    """Score a checkpoint or an .onnx file on a config's test data."""
    with gc_disabled():
        from ..apis.test import test

    test(
        args.config,
        args.checkpoint,
        data=args.data,
        label_format=args.label_format,
        columns=args.columns,
        split=args.split,
        out=args.out,
        show_dir=args.show_dir,
        tta=args.tta,
        fuse=args.fuse,
        runtime=args.runtime,
        amp=args.amp,
        **arguments.job_keywords(args),
    )


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work_dir", metavar="WORK_DIR", help="the folder that train wrote")
    parser.add_argument(
        "--checkpoint", metavar="FILE", help="default: the run's best, or else its last"
    )
    parser.add_argument("--config", metavar="CONFIG", help="default: the run's saved config")
    arguments.add_cfg_options(parser)
    arguments.add_data_root(parser)
    arguments.add_device(parser)


def run_report_command(args: argparse.Namespace) -> None:
    """Write an HTML report of a run's curves, scores and worst predictions."""
    from ..apis.report import report

    written = report(**arguments.keywords(args, cfg_options=arguments.cfg_options(args)))
    for note in written.figures["notes"]:
        print(f"note: {note}")
    print(f"Wrote {written.path}")
