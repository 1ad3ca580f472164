"""The starter weights that come with the package. docs/starter-weights.md describes them."""

from pathlib import Path

from ..errors import CheckpointError
from .records import ArchRecord

STARTER = "starter"
FOLDER = Path(__file__).with_name("starters")
HEADS_FILE = FOLDER / "heads" / "rcnn.pth"


def starter_names() -> list[str]:
    """Return the variants that have starter weights, such as scformer_s."""
    return sorted(path.stem for path in FOLDER.glob("*.pth"))


def starter_file(arch: ArchRecord) -> Path:
    """Return the variant's starter file, or raise a CheckpointError that says how to make one."""
    name = f"{arch['type']}_{arch['name']}".lower()
    if name in starter_names():
        return FOLDER / f"{name}.pth"
    if arch["name"] is None:
        variant = "a custom arch"
        command = "mmscformer.warm_start(arch, DIR, 'start.pth')"
    else:
        variant = name
        arch_name = name.removeprefix("scformer_")
        command = f"mmscformer warm-start --arch {arch_name} --images DIR -o start.pth"
    raise CheckpointError(
        f"There are no starter weights for {variant}. These have some: "
        f"{', '.join(starter_names()) or 'none'}.\n"
        "Give weights with --pretrained FILE (in init_cfg: checkpoint=FILE; in timm: "
        "pretrained_cfg_overlay=dict(file=FILE)), or train from scratch with --no-pretrained. "
        "To make weights from unlabelled images, run the command below. An SCFormer learns much "
        f"faster with --from and another variant.\n  {command}"
    )
