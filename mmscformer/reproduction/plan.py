"""The commands that reproduce the dense-prediction table."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ..config.reading import BUNDLED_DIR, load_config
from ..errors import ConfigError
from ..files import PathLike
from .recipes import IMAGENET, MASK_RCNN, SEMANTIC_FPN, Recipe


def split_batch(total: int, largest: int, gpus: int) -> tuple[int, int, int]:
    """The processes, batch size and accumulation that make ``total``, on at most ``gpus``."""
    processes = max(n for n in range(1, min(gpus, total) + 1) if total % n == 0)
    share = total // processes
    size = max(n for n in range(1, min(largest, share) + 1) if share % n == 0)
    return processes, size, share // size


def plan_table(
    gpus: int, archs: Sequence[str] = ("m", "ml", "l"), work_root: PathLike = "work_dirs"
) -> list[str]:
    """The lines of a shell script. Every run keeps its recipe's total batch, and can be resumed.

    Args:
        gpus: On the one machine. A run uses fewer if that is needed to divide its batch.
        archs: The variants.
        work_root: The folder for the work directories.
    """
    if gpus < 1:
        raise ConfigError(f"The number of GPUs must be 1 or more, not {gpus}.")
    backbones = [f"scformer_{arch}" for arch in archs]
    root = Path(work_root)

    def train(recipe: Recipe, backbone: str) -> str:
        name = recipe.name.format(backbone)
        cfg = load_config(BUNDLED_DIR / f"{name}.py")
        usual = cfg.train_dataloader.batch_size
        processes, size, pieces = split_batch(cfg.auto_scale_lr.base_batch_size, usual, gpus)
        words = ["torchrun", "--standalone", f"--nproc-per-node={processes}", "-m"]
        words = [*(words if processes > 1 else []), "mmscformer", "train", name]
        words += ["--work-dir", str(root / name), "--resume", "--accumulate", str(pieces)]
        if recipe.starts_from_imagenet:
            words += ["--pretrained", str(root / IMAGENET.name.format(backbone) / "epoch_300.pth")]
        if size != usual:
            words += ["--cfg-options", f"train_dataloader.batch_size={size}"]
        return shlex.join(words)

    lines = ["set -e"]
    for title, recipe in (
        ("ImageNet-1K, in data/imagenet", IMAGENET),
        ("Mask R-CNN on COCO, in data/coco", MASK_RCNN),
        ("Semantic FPN on ADE20K, in data/ade/ADEChallengeData2016", SEMANTIC_FPN),
    ):
        lines += [f"# {title}", *(train(recipe, backbone) for backbone in backbones)]
    latency = ["mmscformer", "benchmark", *backbones, "--peers", "--size", "512", "--batch", "32"]
    return [
        *lines,
        "# Latency, on one idle GPU",
        shlex.join([*latency, "--out-dir", str(root / "latency")]),
        "# The tables",
        shlex.join(["mmscformer", "table", str(root), "--out", str(root / "tables.md")]),
    ]
