"""What every ``init`` command calls."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..backbones import SCFORMER_VARIANTS
from ..backbones.archs import resolve_arch
from ..config.reading import load_config
from ..config.writing import Variable, write_config
from ..errors import ConfigError
from ..files import PathLike, output_file
from ..weights.starter import STARTER
from . import planning, rehearsal
from .draft import Draft, LabelledData, Request
from .origin import Origin, choose_origin
from .planning import NewConfig
from .rehearsal import Pace

_SMALLEST_SIZE, _LARGEST_SIZE = 64, 8192
_FEWEST_TIMED_STEPS = 20


def init_config(
    output: PathLike,
    data: LabelledData,
    *,
    arch: str | None = None,
    size: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    flip: bool | None = None,
    pretrained: bool = True,
    from_checkpoint: PathLike | None = None,
    heads_from: PathLike | None = None,
    device: str | None = None,
    timing: bool = True,
    seed: int = 0,
    force: bool = False,
) -> NewConfig:
    """Read labelled data, and write a config that suits it and one device.

    Args:
        output: The config to write.
        data: A ``DetectionData``, ``SegmentationData`` or ``ClassificationData``.
        arch: The SCFormer variant. By default that of ``from_checkpoint``, or else S.
        size: The long side of the pictures that the model sees. By default it follows the data.
        epochs: Passes over the training pictures. By default the length follows their number.
        minutes: In its place, how long training may take on this machine.
        flip: Mirror pictures in training. By default yes, unless the class names suggest sides.
        pretrained: Start the backbone from the starter weights, if the variant has them.
        from_checkpoint: An earlier model to continue from, or a backbone's weights.
        heads_from: A model with any backbone, to take the neck and heads from.
        device: Plan for 'cpu' or 'cuda', by default whichever this machine has.
        timing: Run a few steps, to say how long training will take.
        seed: For the held-out share and for training.
        force: Replace ``output`` if it exists.

    Raises:
        DataError: With every problem in the files.
    """
    path = output_file(output, ".py", rule="A config's name must end in .py", force=force)
    budget = planning.budget_for(device)
    is_timed = timing and budget == planning.budget_for(None)
    _check_numbers(size, epochs, minutes, is_timed)
    if not 0 <= seed < 2**31:
        raise ConfigError(f"The seed must be from 0 to 2**31 - 1, not {seed}.")
    origin = choose_origin(arch, pretrained, from_checkpoint, heads_from)
    budget = budget if origin.is_random else planning.for_fine_tuning(budget)
    widths = list(resolve_arch(origin.arch, SCFORMER_VARIANTS, "SCFormer").channels)
    request = Request(
        budget, origin.arch, widths, seed, size, not origin.is_random, origin.earlier, flip
    )
    draft = data.draft(request)
    pictures = draft.trained_pictures
    steps = planning.training_length(pictures, draft.batch, budget)
    if epochs is not None:
        steps = math.ceil(epochs * pictures / draft.batch)

    taken, pace = _rehearse(_sections(draft, request, origin, steps), origin, is_timed)
    scoring = (planning.validations(budget) + 1) * pace.validation if pace else 0  # And the report.
    if minutes is not None and pace:
        steps = _steps_within(minutes, pace.step, scoring)
    write_config(path, _sections(draft, request, origin, steps))

    variant = origin.arch.upper() if isinstance(origin.arch, str) else "custom"
    choices = [
        f"{draft.title} on SCFormer-{variant}, for one {planning.DEVICE_NAMES[budget.device]}",
        origin.description,
        *taken,
        *planning.describe_data(draft.classes, *draft.pictures, draft.is_held_out),
        *draft.choices,
        f"{steps:,} steps of {draft.batch} pictures ({steps * draft.batch / pictures:,.1f} epochs)",
    ]
    expected = (steps * pace.step + scoring) / 60 if pace else None
    if expected is not None:
        choices.append(f"training should take about {max(1, expected):,.0f} min on this machine")
    return NewConfig(path, choices, draft.notes, origin.is_random, expected)


def _check_numbers(
    size: int | None, epochs: float | None, minutes: float | None, is_timed: bool
) -> None:
    if size is not None and not _SMALLEST_SIZE <= size <= _LARGEST_SIZE:
        raise ConfigError(f"--size must be from {_SMALLEST_SIZE} to {_LARGEST_SIZE}, not {size}.")
    for flag, value in (("--epochs", epochs), ("--minutes", minutes)):
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{flag} must be a positive number, not {value}.")
    if epochs is not None and minutes is not None:
        raise ConfigError("--epochs and --minutes both set the length. Choose one.")
    if minutes is not None and not is_timed:
        raise ConfigError(
            "--minutes has to time a few steps on the device that will train. Run init there, "
            "without --no-timing, or give --epochs."
        )


def _steps_within(minutes: float, step_seconds: float, scoring_seconds: float) -> int:
    steps = int((60 * minutes - scoring_seconds) / step_seconds) // 10 * 10
    if steps < _FEWEST_TIMED_STEPS:
        least = math.ceil((_FEWEST_TIMED_STEPS * step_seconds + scoring_seconds) / 60)
        raise ConfigError(
            f"A step takes {step_seconds:.1f} s here and validating {scoring_seconds:.0f} s, so "
            f"--minutes must be {least} or more. A smaller --size or --arch is quicker."
        )
    return steps


def _rehearse(
    sections: Mapping[str, Mapping[str, object]], origin: Origin, is_timed: bool
) -> tuple[list[str], Pace | None]:
    """Before the file is written, so that none is left which cannot train."""
    if not (is_timed or origin.earlier or origin.backbone_weights not in (None, STARTER)):
        return [], None
    with tempfile.TemporaryDirectory() as folder:
        write_config(path := Path(folder, "draft.py"), sections)
        cfg = load_config(path)
    with rehearsal.rehearsed_model(cfg) as model:
        taken = rehearsal.take_from(origin.earlier, model, cfg) if origin.earlier else []
        return taken, rehearsal.time_training(model, cfg) if is_timed else None


def _sections(
    draft: Draft, request: Request, origin: Origin, steps: int
) -> dict[str, Mapping[str, object]]:
    budget, model = request.budget, dict(draft.model)
    if origin.backbone_weights:
        weights = dict(type="Pretrained", checkpoint=origin.backbone_weights)
        model["backbone"] = {**model["backbone"], "init_cfg": weights}
    if origin.is_from_starter:
        model["backbone"] = {**model["backbone"], **planning.held_still(budget)}
    cropped = " Training takes a `crop` of each." if "crop" in draft.sizes else ""
    sections: dict[str, Mapping[str, object]] = {
        planning.OPENING_COMMENT: planning.opening_settings(*draft.base, request.seed),
        draft.size_comment + cropped: dict(
            data_root=draft.data_root, classes=draft.classes, **draft.sizes
        ),
        f"Sized for one {planning.DEVICE_NAMES[budget.device]}.": dict(model=model),
    }
    if origin.settings:
        comment = "In these layers, of so many rows a class, classes of the same name keep theirs."
        sections[comment] = dict(**origin.settings, class_layers=draft.class_layers)
    sections[draft.data_comment] = dict(
        **planning.loaders(*draft.datasets, draft.batch, budget),
        test_dataloader=Variable("val_dataloader"),
        val_evaluator=draft.evaluator,
        test_evaluator=Variable("val_evaluator"),
    )
    comment = planning.SCHEDULE_COMMENT if origin.is_random else planning.FINE_TUNING_COMMENT
    sections[comment] = planning.schedule_settings(
        steps, draft.lr, draft.metric, budget, request.is_fine_tuning, draft.tuning
    )
    return sections
