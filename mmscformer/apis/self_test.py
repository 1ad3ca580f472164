"""``env --check``: tests the ops, gradients, fusion and training on this machine."""

import contextlib
import copy
import io
import logging
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from torch import Tensor

from ..backbones.fuse import fuse
from ..backbones.registered import SCFormer
from ..bundled import BUNDLED_DIR
from ..checkpoint.reading import Checkpoint
from ..console import with_progress
from ..device import checked_device, use_device
from ..engine.config import load_config
from ..engine.datasets import build_dataset
from ..engine.norms import running_statistics
from ..engine.sync_norm import AllRanksBatchNorm
from ..errors import MissingDependencyError
from ..extras import explain_missing_packages
from ..inference.measure import peak_memory_mb, time_ms
from ..ops import has_compiled_ops
from ..ops.reference import COMPILED_CASES, CUDA_ONLY_CASES, check_against_record
from ..optim import cpu_has_bfloat16
from .demo import draw_dataset
from .env import describe_environment
from .init.dry_run import dry_run_model
from .train import train

MAIN_JOB = "maskrcnn_scformer_l_1x_coco"
_TOLERANCE = 0.02  # GPU convs use TF32, with a 10-bit mantissa. A wrong kernel is off by far more.
_CONFIGS = {"det": "maskrcnn_shapes.py", "seg": "fpn_shapes.py"}


def _relative_error(actual: Iterable[Tensor], expected: Iterable[Tensor]) -> float:
    def flatten(tensors: Iterable[Tensor]) -> Tensor:
        return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])

    reference = flatten(expected)
    return float((flatten(actual) - reference).norm() / reference.norm())


def _within_tolerance(error: float, reference: str) -> str:
    if not error < _TOLERANCE:
        raise AssertionError(f"differs by {error:.1e} from {reference}")
    return f"within {error:.0e} of {reference}"


def _check_ops(device: str) -> str:
    has_all = device.startswith("cuda") or not has_compiled_ops()
    cases = COMPILED_CASES | (CUDA_ONLY_CASES if has_all else {})
    wrong = []
    for name, case in cases.items():
        try:
            check_against_record(name, case(device), 1e-5 if device == "cpu" else 1e-3)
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


def _check_gradients(device: str) -> str:
    backbone, images = _backbone_and_images()
    reference = copy.deepcopy(backbone).double()
    gradients = []
    for model, batch in (
        (backbone.to(device), images.to(device)),
        (reference, images.double()),
    ):
        loss = torch.stack([x.sin().mean() for x in model.train()(batch)]).sum()
        gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    return _within_tolerance(_relative_error(*gradients), "the float64 gradients on the CPU")


@torch.no_grad()
def _check_fusion(device: str) -> str:
    backbone, images = _backbone_and_images()
    expected = backbone.eval()(images)
    actual = fuse(backbone).to(device)(images.to(device))
    return _within_tolerance(_relative_error(actual, expected), "the unfused backbone on the CPU")


def _check_sync_norm(folder: Path, device: str) -> str:
    """In a group of one process, the norm for several must equal BatchNorm."""
    if torch.distributed.is_initialized():
        return "not checked, as this process is in a group already"
    backend = (
        "nccl" if device.startswith("cuda") and torch.distributed.is_nccl_available() else "gloo"
    )
    store = torch.distributed.FileStore(str(folder / "group"), 1)
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        x = 3 + torch.randn(2, 8, 9, 7, generator=torch.Generator().manual_seed(0))
        results = []
        for norm in (AllRanksBatchNorm(8), torch.nn.BatchNorm2d(8)):
            inputs = x.to(device, copy=True).requires_grad_()
            outputs = norm.to(device)(inputs)
            gradients = torch.autograd.grad(outputs.exp().sum(), [inputs, *norm.parameters()])
            results.append([outputs.detach(), *gradients, *running_statistics(norm)])
    finally:
        torch.distributed.destroy_process_group()
    expected = [tensor.cpu() for tensor in results[1]]
    return _within_tolerance(_relative_error(results[0], expected), "BatchNorm")


def _close_log(logger: logging.Logger) -> None:
    """Windows cannot delete a folder that holds an open file."""
    for handler in list(logger.handlers):
        if isinstance(handler, logging.FileHandler):
            logger.removeHandler(handler)
            handler.close()


def _check_training(folder: Path, task: str, device: str) -> str:
    """Train for four steps and validate, then resume from step 2 and compare the weights."""
    draw_dataset(folder, train=8, val=2)
    options: dict[str, object] = {
        "train_cfg": dict(max_iters=4, val_interval=4),
        "default_hooks.checkpoint": dict(by_epoch=False, interval=2, max_keep_ckpts=2),
        "optim_wrapper.optimizer": dict(_delete_=True, type="MuonWithAdamW", lr=1e-3),
        "log_level": "ERROR",
    }
    if task == "det":
        options["model.train_cfg.rpn_proposal.nms.split_thr"] = 500  # As for a CPU's plan.
    cfg = load_config(BUNDLED_DIR / "examples" / _CONFIGS[task], options, folder)
    amp = device.startswith("cuda") or (device == "cpu" and cpu_has_bfloat16())
    # With its default initial scale, the loss scaler might skip all four steps.
    scaling = {"optim_wrapper.loss_scale": 128.0} if device.startswith("cuda") else {}
    job: dict[str, Any] = dict(amp=amp, device=device, launcher="none", cfg_options=scaling)
    with contextlib.redirect_stdout(io.StringIO()):
        for name, resume in (("whole", False), ("resumed", folder / "whole/iter_2.pth")):
            _close_log(train(cfg, work_dir=folder / name, resume=resume, **job).logger)
    whole, resumed, halfway = (
        [t for key, t in Checkpoint.read(folder / name).state.items() if key.endswith(".weight")]
        for name in ("whole/iter_4.pth", "resumed/iter_4.pth", "whole/iter_2.pth")
    )
    gap = _relative_error(resumed, whole)
    progress = _relative_error(halfway, whole)
    # GPU kernels are not deterministic, so only a CPU must resume exactly.
    if not progress or gap > (0 if device == "cpu" else progress / 2):
        raise AssertionError(
            f"resuming is off by {gap:.1e}; two steps change the weights by {progress:.1e}"
        )
    precision = "with --amp" if amp else "in float32, as --amp does not support this device"
    accuracy = f"to within {gap:.0e}" if gap else "exactly"
    return f"trains {precision}, validates, saves, and resumes {accuracy}"


def time_main_job(
    folder: Path, device: str, size: tuple[int, int] = (1333, 800), steps: int = 9
) -> str:
    """Time the main job's model and optimiser on one batch of drawn shapes, without loading it."""
    draw_dataset(folder, train=2, val=1)
    shapes = load_config(BUNDLED_DIR / "examples" / _CONFIGS["det"], data_root=folder)
    shapes.train_dataloader.dataset.pipeline.insert(2, dict(type="Resize", scale=size))
    cfg = load_config(MAIN_JOB)
    target = torch.device(device)
    with dry_run_model(cfg) as model:
        dataset = build_dataset(shapes.train_dataloader.dataset)
        batch = pseudo_collate([dataset[0], dataset[1]])
        optimiser = build_optim_wrapper(model.to(target).train(), cfg.optim_wrapper)
        step = partial(model.train_step, batch, optimiser)
        step()  # Warms up, and allocates the optimiser's state.
        held_mb = torch.cuda.memory_allocated() / 1e6 if target.type == "cuda" else 0
        peak_mb = held_mb + peak_memory_mb(step, target)
        seconds = median(time_ms(step, target) for _ in range(steps)) / 1000
    return (
        f"{MAIN_JOB} takes {seconds:.2f} s and {peak_mb / 1000:.2f} GB for a step of 2 images of "
        f"{size[0]}x{size[1]}, in float32"
    )


@dataclass
class SelfTest:
    """The results of ``check_environment``. ``str()`` formats them for a bug report.

    Attributes:
        environment: The result of ``describe_environment``, plus the device that was tested.
        outcomes: Each check's status ('ok', 'skipped' or 'FAILED'), details and time in seconds.
    """

    environment: dict[str, str]
    outcomes: dict[str, tuple[str, str, float]] = field(default_factory=dict)

    @property
    def failed(self) -> list[str]:
        return [name for name, (status, *_) in self.outcomes.items() if status == "FAILED"]

    def __str__(self) -> str:
        lines = [*(f"{name:<16}{value}" for name, value in self.environment.items()), ""]
        for name, (status, details, seconds) in self.outcomes.items():
            lines.append(f"{status:<9}{name} ({seconds:.0f} s): {details}")
        summary = "Please send this report with your bug report." if self.failed else "None failed."
        return "\n".join([*lines, "", summary])


def check_environment(device: str | None = None) -> SelfTest:
    """Test the ops, the backbone, and detector and segmentor training. Needs no data or network."""
    target = str(checked_device(device))
    report = SelfTest({**describe_environment(), "checked on": target})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, use_device(target):
        checks: dict[str, Callable[[str], str]] = {
            "ops": _check_ops,
            "gradients": _check_gradients,
            "fuse": _check_fusion,
            "Mask R-CNN": partial(_check_training, Path(folder, "det"), "det"),
            "Semantic FPN": partial(_check_training, Path(folder, "seg"), "seg"),
        }
        if target.startswith("cuda"):  # On a CPU, the main job would take minutes.
            checks["SyncBN"] = partial(_check_sync_norm, Path(folder))
            checks["main job"] = partial(time_main_job, Path(folder, "main"))
        for name, check in with_progress(checks.items(), "Checking"):
            started = time.monotonic()
            status, details = _run_check(check, target)
            report.outcomes[name] = (status, details, time.monotonic() - started)
    return report


def _run_check(check: Callable[[str], str], device: str) -> tuple[str, str]:
    try:
        with explain_missing_packages():
            return "ok", check(device)
    except MissingDependencyError as error:
        return "skipped", str(error)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[-6:]
        # Give file names only, to keep the user's paths out of a bug report.
        places = " > ".join(f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        return "FAILED", f"{type(error).__name__}: {error}\n{'':<9}at {places}"
