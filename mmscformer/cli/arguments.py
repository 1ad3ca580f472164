"""Arguments that several commands share."""

import argparse
from typing import Any

from ..config.option_syntax import parse_options, with_home

# As ``backbones`` has them, which would import torch.
SCFORMER_NAMES = ("xxs", "xs", "s", "m", "ml", "l")
ARCH_NAMES = (*SCFORMER_NAMES, "iformer_s", "iformer_b", "iformer_l")


class Parser(argparse.ArgumentParser):
    """Where a positional argument may be left out, argparse takes none after the first flag."""

    is_intermixed = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.is_intermixed:
            return super().parse_known_args(args, namespace)
        self.is_intermixed = False  # The next call may come back here.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.is_intermixed = True


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def size(text: str) -> tuple[int, int]:
    """One side, or height and width."""
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"expected a size such as 512 or 800x1333, not {text!r}")
    return int(sides[0]), int(sides[-1])


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a path, URL or hf://owner/repo/file"
    )


def add_model(parser: Any, kinds: str) -> None:
    """One file, or CONFIG and CHECKPOINT."""
    parser.is_intermixed = True
    parser.add_argument(
        "config", metavar="MODEL", help=f"{kinds}; or a config, and then its checkpoint"
    )
    parser.add_argument("checkpoint", nargs="?", help=argparse.SUPPRESS)
    add_cfg_options(parser)


def add_runtime(parser: argparse.ArgumentParser, purpose: str = "for an .onnx file") -> None:
    parser.add_argument(
        "--runtime",
        choices=["onnxruntime", "openvino"],
        help=f"{purpose}; default: the first that is installed",
    )


def add_no_fuse(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-fuse", dest="fuse", action="store_false", help="run the backbone as it was trained"
    )


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a path, or a bundled config's name")
    add_cfg_options(parser)


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="change config values, as in train_dataloader.batch_size=1; +KEY=VALUE adds a new key",
    )


def add_data_root(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-root", metavar="DIR", help="the data folder, in place of the config's"
    )


def add_job(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_data_root(parser)
    parser.add_argument("--work-dir", metavar="DIR", help="default: work_dirs/<config name>")
    add_launcher(parser)
    add_device(parser)


def _gpus(text: str) -> int | str:
    return text if text == "all" else positive_integer(text)


def add_launcher(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpus", type=_gpus, metavar="N|all", help="start a process for each GPU; default: one"
    )
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        help="default: pytorch under torchrun, else none",
    )
    # torch.distributed.launch passes it; it also sets LOCAL_RANK, which is what gets read.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def add_start(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help="continue from the work directory's newest checkpoint, or from FILE",
    )
    parser.add_argument(
        "--restart",
        action="store_true",
        help="start afresh, moving the work directory's checkpoints into a subfolder",
    )
    parser.add_argument("--compile", action="store_true", help="torch.compile the backbone")
    add_amp(parser)


def add_amp(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--amp", action="store_true", help="mixed precision; needs a GPU, or a CPU with bfloat16"
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="cpu, cuda, cuda:1, mps...; default: cuda if there is a GPU, else cpu"
    )


def expand_homes(args: argparse.Namespace) -> None:
    """Shells leave the ~ in ``--out=~/file`` as it is."""

    def expanded(value: object) -> object:
        if isinstance(value, list):
            return list(map(expanded, value))
        return with_home(value) if isinstance(value, str) else value

    vars(args).update({k: expanded(v) for k, v in vars(args).items() if k != "classes"})


def keywords(args: argparse.Namespace, **replaced: Any) -> dict[str, Any]:
    """The arguments, for a function whose parameters have the flags' names."""
    given = {k: v for k, v in vars(args).items() if k not in ("command", "local_rank")}
    return given | replaced


def cfg_options(args: argparse.Namespace) -> dict[str, Any]:
    return parse_options(args.cfg_options)


def job_keywords(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "work_dir": args.work_dir,
        "data_root": args.data_root,
        "launcher": args.launcher,
        "device": args.device,
        "cfg_options": cfg_options(args),
    }
