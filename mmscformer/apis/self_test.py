"""``env --check``: tries the ops, gradients, fusion and training on this machine."""

import contextlib
import copy
import io
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..backbones.scformer import SCFormer
from ..bundled import BUNDLED_DIR
from ..checkpoint.reading import Checkpoint
from ..console import with_progress
from ..device import checked_device, use_device
from ..engine.config import load_config
from ..errors import MissingDependencyError
from ..extras import explain_missing_packages
from ..inference.fuse import fuse
from ..ops import has_compiled_ops
from ..ops import reference as op_cases
from ..optim import cpu_has_bfloat16
from .demo import draw_dataset
from .env import describe_environment
from .train import train

_TOLERANCE = 0.02  # Convs on a GPU use TF32, with ten bits. A wrong kernel is off by far more.
_CONFIGS = {"det": "maskrcnn_shapes.py", "seg": "fpn_shapes.py"}


def _distance(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    ours, theirs = (
        torch.cat([t.detach().cpu().flatten() for t in each]) for each in (actual, expected)
    )
    return float((ours - theirs).norm() / theirs.norm())


def _within_tolerance(distance: float, of_what: str) -> str:
    if not distance < _TOLERANCE:
        raise AssertionError(f"off by {distance:.1e} of {of_what}")
    return f"within {distance:.0e} of {of_what}"


def ops(device: str) -> str:
    has_all = device.startswith("cuda") or not has_compiled_ops()
    cases = op_cases.COMPILED_CASES | (op_cases.CUDA_ONLY_CASES if has_all else {})
    wrong = []
    for name, case in cases.items():
        try:
            op_cases.check_against_record(name, case(device), 1e-5 if device == "cpu" else 1e-3)
        except (AssertionError, RuntimeError) as error:
            wrong.append(f"{name} ({' '.join(str(error).split())[:120]})")
    if wrong:
        raise AssertionError("; ".join(wrong))
    return f"{len(cases)} cases match the recorded vectors"


def _backbone_and_images() -> tuple[SCFormer, Tensor]:
    backbone = SCFormer("s", init_cfg=dict(type="Pretrained", checkpoint="starter"))
    with contextlib.redirect_stdout(io.StringIO()):
        backbone.init_weights()
    return backbone, torch.randn(4, 3, 96, 128, generator=torch.Generator().manual_seed(0))


def gradients(device: str) -> str:
    backbone, images = _backbone_and_images()
    reference = copy.deepcopy(backbone).double()
    found = []
    for model, batch in (
        (backbone.to(device), images.to(device)),
        (reference, images.double()),
    ):
        loss = torch.stack([each.sin().mean() for each in model.train()(batch)]).sum()
        found.append(torch.autograd.grad(loss, list(model.parameters())))
    return _within_tolerance(_distance(*found), "those in double precision on the CPU")


@torch.no_grad()
def fusion(device: str) -> str:
    backbone, images = _backbone_and_images()
    expected = backbone.eval()(images)
    actual = fuse(backbone).to(device)(images.to(device))
    return _within_tolerance(_distance(actual, expected), "the plain backbone on the CPU")


def training(folder: Path, task: str, device: str) -> str:
    """Four steps and a validation; then the last two again, from the checkpoint before them."""
    draw_dataset(folder, train=8, val=2)
    options: dict[str, object] = {
        "train_cfg": dict(max_iters=4, val_interval=4),
        "default_hooks.checkpoint": dict(by_epoch=False, interval=2, max_keep_ckpts=2),
        "optim_wrapper.optimizer": dict(_delete_=True, type="MuonWithAdamW", lr=1e-3),
        "log_level": "ERROR",
    }
    if task == "det":
        options["model.train_cfg.rpn_proposal.nms.split_thr"] = 500  # As init writes it.
    cfg = load_config(BUNDLED_DIR / "examples" / _CONFIGS[task], options, folder)
    amp = device.startswith("cuda") or (device == "cpu" and cpu_has_bfloat16())
    # From its usual start, the loss scaler might skip all four steps.
    scaling = {"optim_wrapper.loss_scale": 128.0} if device.startswith("cuda") else {}
    job: dict[str, Any] = dict(amp=amp, device=device, launcher="none", cfg_options=scaling)
    with contextlib.redirect_stdout(io.StringIO()):
        for name, resume in (("whole", False), ("resumed", folder / "whole/iter_2.pth")):
            train(cfg, work_dir=folder / name, resume=resume, **job)
    whole, resumed, halfway = (
        [t for key, t in Checkpoint.read(folder / name).state.items() if key.endswith(".weight")]
        for name in ("whole/iter_4.pth", "resumed/iter_4.pth", "whole/iter_2.pth")
    )
    gap, progress = _distance(resumed, whole), _distance(halfway, whole)
    # A GPU's kernels add up in no fixed order.
    if not progress or gap > (0 if device == "cpu" else progress / 2):
        raise AssertionError(f"resuming is off by {gap:.1e}, where two steps move {progress:.1e}")
    precision = "with --amp" if amp else "in float32, as --amp does not serve this device"
    return (
        f"trains {precision}, validates, saves, and resumes {f'to {gap:.0e}' if gap else 'exactly'}"
    )


@dataclass
class SelfTest:
    """``str()`` of it is the report to send.

    Attributes:
        environment: As ``describe_environment`` gives it, and the device that was tried.
        outcomes: By trial: 'ok', 'skipped' or 'FAILED'; what was seen; and the seconds taken.
    """

    environment: dict[str, str]
    outcomes: dict[str, tuple[str, str, float]] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        return [name for name, (status, *_) in self.outcomes.items() if status == "FAILED"]

    def __str__(self) -> str:
        lines = [*(f"{name:<16}{value}" for name, value in self.environment.items()), ""]
        for name, (status, seen, seconds) in self.outcomes.items():
            lines.append(f"{status:<9}{name} ({seconds:.0f} s): {seen}")
        eval_result = (
            "Please send this report with your bug report." if self.failed else "None failed."
        )
        return "\n".join([*lines, "", eval_result])


def check_environment(device: str | None = None) -> SelfTest:
    """Try the ops, the backbone, and training both dense tasks. It needs no data or network."""
    target = str(checked_device(device))
    report = SelfTest({**describe_environment(), "checked on": target})
    with tempfile.TemporaryDirectory() as folder, use_device(target):
        planned: dict[str, Callable[[str], str]] = {
            "ops": ops,
            "gradients": gradients,
            "fuse": fusion,
            "Mask R-CNN": partial(training, Path(folder, "det"), "det"),
            "Semantic FPN": partial(training, Path(folder, "seg"), "seg"),
        }
        for name, trial in with_progress(planned.items(), "Checking"):
            started = time.monotonic()
            report.outcomes[name] = *_outcome(trial, target), time.monotonic() - started
    return report


def _outcome(trial: Callable[[str], str], device: str) -> tuple[str, str]:
    try:
        with explain_missing_packages():
            return "ok", trial(device)
    except MissingDependencyError as error:
        return "skipped", str(error)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-6:]  # Without the user's folders.
        places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return "FAILED", f"{type(error).__name__}: {error}\n{'':<9}at {places}"
