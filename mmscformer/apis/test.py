"""What the ``test`` command calls."""

import math
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook

from ..config.reading import ConfigSource
from ..deploy.fusing_hook import FuseHook
from ..engine.run_record import is_ema_hook
from ..errors import ConfigError
from ..files import PathLike, json_that, output_file, refuse_foreign, write_json
from ..inference.model_file import is_onnx
from ..optim.precision import check_mixed_precision, mixed_precision
from ..tasks import task_of
from ..weights import Checkpoint
from .drawing_hook import DrawPredictionsHook
from .graph_scoring import score_graph
from .job_setup import build_runner, check_data_exists, job_config, require_parts

_NOT_FOR_METRICS = (".pth", ".safetensors", ".pkl", ".pickle", ".py")


def test(
    config: ConfigSource,
    checkpoint: PathLike,
    *,
    work_dir: PathLike | None = None,
    data_root: PathLike | None = None,
    out: PathLike | None = None,
    show_dir: PathLike | None = None,
    tta: bool = False,
    fuse: bool = True,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str | None = None,
    device: str | None = None,
    runtime: str | None = None,
    amp: bool = False,
) -> dict[str, float | None]:
    """Score a checkpoint on the config's test data, and return the metrics (None if undefined).

    Args:
        config: A path, a bundled config's name, or a Config.
        checkpoint: A path, a URL or hf://owner/repo/file; or an .onnx file.
        work_dir: For the log. By default the config's, or work_dirs/<its name>.
        data_root: Replaces the config's data folder in every loader and evaluator.
        out: A file for the metrics, as flat JSON.
        show_dir: A folder for a picture of each prediction.
        tta: Use test-time augmentation.
        fuse: Run the backbone in its faster form for inference.
        cfg_options: Values by dotted key. A new key needs a leading ``+``.
        launcher: none, pytorch, slurm or mpi. By default pytorch under torchrun, else none.
        device: Such as cpu, cuda:1 or mps. By default a GPU if there is one, but not Apple's.
        runtime: For ONNX, 'onnxruntime' or 'openvino'.
        amp: Mixed precision, on a GPU or a CPU with bfloat16.

    Raises:
        UserError: The config or data are wrong, or the checkpoint does not fit them.
    """
    cfg = job_config(config, cfg_options, data_root, work_dir, launcher, device)
    require_parts(cfg, "test", "test_dataloader", "test_cfg", "test_evaluator")
    check_data_exists(cfg, ("test",))
    if out is not None:
        out = output_file(
            out, refused=_NOT_FOR_METRICS, rule="--out takes a file for the metrics as JSON"
        )
        refuse_foreign(out, json_that(_are_metrics))
    if is_onnx(checkpoint):
        if tta or show_dir or cfg.launcher != "none" or device not in (None, "cpu"):
            raise ConfigError(
                "An .onnx file is scored in one CPU process, without --tta or --show-dir."
            )
        scores = score_graph(cfg, checkpoint, runtime, amp)
    elif runtime:
        raise ConfigError(f"A runtime is for an .onnx file. Export {checkpoint} to one first.")
    else:
        scores = _score_checkpoint(cfg, checkpoint, show_dir, tta, fuse, amp)
    metrics = {
        # Through text, or a float32 93.47 would become 93.47000122070312.
        name: float(str(value)) if math.isfinite(value) else None
        for name, value in scores.items()
        if isinstance(value, Real)
    }

    def is_score(name: str) -> bool:
        """Numbers by name may be the user's own too. Metrics have a prefix, but for mmseg's."""
        return name in metrics or "/" in name or name == "aAcc"

    if out is not None and is_main_process():
        refuse_foreign(Path(out), json_that(lambda old: not old or any(map(is_score, old))))
        write_json(Path(out), metrics)
    return metrics


test.__test__ = False  # type: ignore[attr-defined]  # For pytest, where a user imports it.


def _score_checkpoint(
    cfg: Config, checkpoint: PathLike, show_dir: PathLike | None, tta: bool, fuse: bool, amp: bool
) -> dict[str, Any]:
    weights = Checkpoint.read(checkpoint)
    task_of(cfg).settle_classes(cfg, weights)
    cfg.load_from, cfg.resume = weights.name, False
    if tta:
        task_of(cfg).enable_tta(cfg)
    # The averaged weights load directly. The hook would swap parameters that fusion replaces.
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks") or [] if not is_ema_hook(hook)]
    hooks = [*([FuseHook()] if fuse else []), *_drawing_hooks(cfg, show_dir)]
    runner = build_runner(cfg)
    if amp:  # Around the step itself: mmengine's loop turns autocast off.
        model = runner.bare_model
        check_mixed_precision(next(model.parameters()).device.type)
        model.test_step = mixed_precision(model)(model.test_step)
    runner.already_read = weights
    del weights  # So that its memory is freed once the model has it.
    for hook in hooks:
        runner.register_hook(hook)
    return runner.test()


def _are_metrics(contents: dict[str, object]) -> bool:
    return all(isinstance(value, float | None) for value in contents.values())


def _drawing_hooks(cfg: Config, show_dir: PathLike | None) -> list[Hook]:
    if show_dir is None:
        return []
    task = task_of(cfg)
    if task.draw_sample:
        return [DrawPredictionsHook(Path(show_dir).expanduser(), task.draw_sample)]
    if task.draw_from_metric is None:
        raise ConfigError("--show-dir draws for mmdet, mmseg and mmpretrain configs only.")
    task.draw_from_metric(cfg, Path(show_dir).expanduser())
    return []
