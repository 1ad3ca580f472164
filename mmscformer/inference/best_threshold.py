"""The score threshold that ``report`` found, kept beside the checkpoint that it holds for."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from ..errors import ConfigError
from ..files import PathLike

FIGURES_NAME = "report.json"


def digest_of(checkpoint: Path) -> str:
    return hashlib.sha256(checkpoint.read_bytes()).hexdigest()


def reported_threshold(checkpoint: PathLike) -> float | None:
    path = Path(checkpoint).expanduser()
    with suppress(OSError, ValueError, LookupError, TypeError):
        figures = json.loads(path.with_name(FIGURES_NAME).read_bytes())
        if figures["checkpoint_sha256"] == digest_of(path):
            return float(figures["score_threshold"] or 0)  # Only detectors have one.
    return None


def best_threshold(path: PathLike, stored: float | None = None) -> float:
    """``stored`` is the one that ``export`` put into the file."""
    if (threshold := reported_threshold(path) if stored is None else stored) is not None:
        return threshold
    raise ConfigError(
        f"The best threshold comes from a {FIGURES_NAME} beside {path}, made for that very file, "
        "and there is none. Run `mmscformer report` on its folder, with it as --checkpoint, "
        "before any export; or give a number."
    )
