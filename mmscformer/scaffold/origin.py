"""Which weights a new config starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..backbones import SCFORMER_VARIANTS, SCFormer
from ..backbones.archs import resolve_arch
from ..errors import CheckpointError, ConfigError
from ..files import PathLike
from ..weights import Checkpoint
from ..weights.sources import is_remote
from ..weights.starter import STARTER, starter_names
from ..weights.state import under
from ..weights.whole_model import BACKBONE
from .earlier import recorded_model
from .planning import absolute

_DEFAULT_ARCH = "s"


@dataclass(frozen=True)
class Origin:
    """Where a model's weights come from.

    Attributes:
        arch: A variant's name, or a custom shape.
        description: In words, for the user.
        backbone_weights: For the backbone's ``init_cfg``.
        settings: The config's ``load_from`` or ``heads_from``.
        earlier: The file that those name.
    """

    arch: str | Mapping[str, object]
    description: str
    backbone_weights: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    earlier: Checkpoint | None = None

    @property
    def is_random(self) -> bool:
        return self.backbone_weights is None and "load_from" not in self.settings

    @property
    def is_from_starter(self) -> bool:
        """Or from a model that kept their statistics. Other weights may be too young for that."""
        if "load_from" in self.settings and self.earlier:
            return bool(recorded_model(self.earlier, "backbone.norm_eval"))
        return self.backbone_weights == STARTER


def choose_origin(
    arch: str | None,
    pretrained: bool,
    from_checkpoint: PathLike | None,
    heads_from: PathLike | None,
) -> Origin:
    if arch is not None:
        resolve_arch(arch, SCFORMER_VARIANTS, "SCFormer")
        arch = arch.lower()
    if from_checkpoint is None:
        origin = _starter_or_random(arch or _DEFAULT_ARCH, pretrained)
    elif not pretrained:
        raise ConfigError("--no-pretrained starts at random, and --from from a file. Choose one.")
    else:
        origin = _continued(_read(from_checkpoint), arch)
    if heads_from is None:
        return origin
    if origin.earlier:
        raise ConfigError("--from and --heads-from would both fill the heads. Choose one.")
    lender = _read(heads_from)
    return replace(origin, settings={"heads_from": lender.name}, earlier=lender)


def _read(source: PathLike) -> Checkpoint:
    return Checkpoint.read(source if is_remote(source) else absolute(source))


def _starter_or_random(arch: str, pretrained: bool) -> Origin:
    offered = [name.removeprefix("scformer_") for name in starter_names()]
    if not pretrained:
        return Origin(arch, "starts from random weights")
    if arch in offered:
        return Origin(arch, "the backbone starts from the starter weights", STARTER)
    others = f" (--arch {' and '.join(offered)} would have them)" if offered else ""
    return Origin(
        arch, f"starts from random weights: {arch.upper()} has no starter weights{others}"
    )


def _continued(checkpoint: Checkpoint, wanted: str | None) -> Origin:
    whole = under(checkpoint.state, BACKBONE)
    trunk, recorded = whole or checkpoint.state, dict(checkpoint.meta.get("arch") or {})
    is_recorded = recorded.pop("type", None) == SCFormer.family
    arch = (recorded.pop("name", None) or recorded) if is_recorded else SCFormer.variant_in(trunk)
    if not arch:
        raise CheckpointError(
            f"{checkpoint.name} holds no SCFormer variant, so it cannot be continued. To take only "
            "what fits of its neck and heads, give it with --heads-from."
        )
    if wanted not in (None, arch):
        raise ConfigError(
            f"{checkpoint.name} holds {SCFormer.name_variant(trunk)}, not --arch {wanted}. Leave "
            "--arch out, or take only its neck and heads with --heads-from."
        )
    if not whole:
        return Origin(arch, f"the backbone starts from {checkpoint.name}", checkpoint.name)
    settings = {"load_from": checkpoint.name}
    return Origin(arch, f"continues from {checkpoint.name}", None, settings, checkpoint)
