"""Arguments that several commands share."""

import argparse
import ast
import re
from collections.abc import Iterable
from typing import Any

from ..errors import ConfigError
from ..fileio import expand_home

# Repeated from ``backbones``, because importing that package imports torch.
SCFORMER_NAMES = ("xxs", "xs", "s", "m", "ml", "l")
ARCH_NAMES = (*SCFORMER_NAMES, "iformer_s", "iformer_b", "iformer_l")
_CONSTANTS = {"true": True, "false": False, "none": None}
_BRACKETS = {"[": "]", "(": ")"}


class Parser(argparse.ArgumentParser):
    """A parser that can accept positional arguments after flags.

    Plain argparse cannot do so if a positional argument is optional. Set ``is_intermixed`` then.
    """

    is_intermixed = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.is_intermixed:
            return super().parse_known_args(args, namespace)
        self.is_intermixed = False  # parse_known_intermixed_args may call this method.
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self.is_intermixed = True


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def size(text: str) -> tuple[int, int]:
    """Parse ``N`` or ``HxW`` into (height, width)."""
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) for side in sides):
        raise argparse.ArgumentTypeError(f"expected a size such as 512 or 800x1333, not {text!r}")
    return int(sides[0]), int(sides[-1])


def add_checkpoint(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a path, URL or hf://owner/repo/file; for an ImageNet config, also starter",
    )


def add_model(parser: Any, kinds: str) -> None:
    """Add the model's arguments: either one file, or a config and a checkpoint."""
    parser.is_intermixed = True
    parser.add_argument(
        "config", metavar="MODEL", help=f"{kinds}, or a config followed by its checkpoint"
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
        "--no-fuse", dest="fuse", action="store_false", help="do not fuse the backbone's layers"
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
    parser.add_argument("--data-root", metavar="DIR", help="override the config's data folder")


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
        "--gpus", type=_gpus, metavar="N|all", help="start one process per GPU; default: one"
    )
    parser.add_argument(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        help="default: pytorch under torchrun, else none",
    )
    # Ignored in favour of LOCAL_RANK. OpenMMLab's dist_train.sh passes it through torch's launcher.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)


def add_training_flags(parser: argparse.ArgumentParser) -> None:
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
        help="start over, moving the work directory's checkpoints into a subfolder",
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
    """Expand ``~`` in the arguments, because shells do not expand it in ``--out=~/file``."""
    vars(args).update({k: expand_home(v) for k, v in vars(args).items() if k != "classes"})


def add_format(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument(
        "--format", dest="label_format", type=str.lower, metavar="NAME", help=help_text
    )


class _StoreColumns(argparse.Action):
    """Collects the ROLE=TITLE words of every --columns into one dict."""

    def __call__(self, parser: Any, namespace: Any, words: Any, flag: str | None = None) -> None:
        columns = dict(getattr(namespace, self.dest) or {})
        for word in words:
            role, _, title = word.partition("=")
            if not title:
                parser.error(f"{flag} takes ROLE=TITLE, such as class=species, and not {word!r}")
            columns[role.strip().lower()] = title.strip()
        setattr(namespace, self.dest, columns)


def add_columns(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        nargs="+",
        action=_StoreColumns,
        metavar="ROLE=TITLE",
        help="which column of a CSV file holds what, such as class=species or split=none",
    )


def keywords(args: argparse.Namespace, **replaced: Any) -> dict[str, Any]:
    """Return the arguments as keywords, for a function with parameters named like the flags."""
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


def parse_options(words: Iterable[str]) -> dict[str, Any]:
    options = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals or not key:
            raise ConfigError(
                f"--cfg-options takes KEY=VALUE, not {word!r}. Put CONFIG and CHECKPOINT before "
                "it, and quote a value that has spaces."
            )
        is_class_names = key.rpartition(".")[2].lstrip("+") == "classes"
        if not is_class_names and re.fullmatch(r"-?\d+(,\d+)*,0\d+(,\d+)*", text.strip()):
            raise ConfigError(
                f"--cfg-options {word}: a comma makes a list. Write a number without commas and "
                "with a decimal point, such as 3000 or 0.001."
            )
        options[key] = parse_value(text)
        if isinstance(options[key], str) and not is_class_names:
            options[key] = expand_home(options[key])
    return options


def parse_value(text: str) -> Any:
    """Parse a Python literal or mmengine's shorthand (``true``, ``a,b``, ``[a,b]``).

    Anything else is returned as a string. Unlike mmengine, this keeps the spaces inside strings.
    """
    text = text.strip()
    if text.lower() in ("true", "false") or text == "None":
        return _CONSTANTS[text.lower()]
    items = _split_outside_brackets(text)
    if len(items) > 1:
        return [parse_value(item) for item in items if item.strip()]
    if not text[:1].isdigit() or "_" not in text:  # Python would read 2024_01 as a number.
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            pass
    if text[:1] in _BRACKETS and text[-1] == _BRACKETS[text[0]]:
        values = [parse_value(item) for item in _split_outside_brackets(text[1:-1]) if item.strip()]
        return values if text[0] == "[" else tuple(values)
    return text


def _split_outside_brackets(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    items = [""]
    depth = 0
    quote = ""
    for position, char in enumerate(text):
        if quote:
            quote = "" if char == quote else quote
        elif char in "'\"" and text[:position].rstrip()[-1:] in ("", *",[({:"):
            quote = char
        elif char == "," and depth == 0:
            items.append("")
            continue
        elif char in "[({":
            depth += 1
        elif char in "])}":
            depth -= 1
        items[-1] += char
    return items
