"""The starter weights that come with the package. docs/starter-weights.md is their card."""

from pathlib import Path

from ..errors import CheckpointError
from .records import ArchRecord

STARTER = "starter"
FOLDER = Path(__file__).with_name("starters")


def starter_names() -> list[str]:
    """The variants that have them, such as scformer_s."""
    return sorted(path.stem for path in FOLDER.glob("*.pth"))


def asks_for_starter(source: object) -> bool:
    """A user's own file of that name comes first."""
    return source == STARTER and not Path(STARTER).is_file()


def starter_file(arch: ArchRecord) -> Path:
    """Raises CheckpointError, saying how to make some, for a variant without them."""
    name = f"{arch['type']}_{arch['name']}".lower()
    if name in starter_names():
        return FOLDER / f"{name}.pth"
    which = name
    how = f"mmscformer warm-start --arch {name.removeprefix('scformer_')} --images DIR -o start.pth"
    if arch["name"] is None:
        which, how = "a custom arch", "mmscformer.warm_start(arch, DIR, 'start.pth')"
    raise CheckpointError(
        f"There are no starter weights for {which}. These have some: "
        f"{', '.join(starter_names()) or 'none'}.\n"
        "Give weights with --pretrained FILE (in init_cfg: checkpoint=FILE; in timm: "
        "pretrained_cfg_overlay=dict(file=FILE)), or start at random with --no-pretrained. "
        "To make weights from unlabelled images, run this. An SCFormer learns far sooner with "
        f"--from and a smaller variant.\n  {how}"
    )
