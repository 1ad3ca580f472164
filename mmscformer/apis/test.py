"""The ``test`` command: scores a checkpoint or an ONNX file on a config's test data."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.evaluator import Evaluator
from mmengine.hooks import Hook
from mmengine.logging import print_log
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from ..backbones.fuse import fuse_in_place
from ..checkpoint.initial_weights import InitialWeights
from ..checkpoint.reading import Checkpoint
from ..console import warn, with_progress
from ..data.bit_depth import WHITE_16_BIT
from ..data.drawing import check_overwrite_images, draw_sheet, save_drawing
from ..data.images import read_as_dataset, read_header, read_image
from ..data.inputs import output_stems
from ..data.own_outputs import mark_as_drawings
from ..data.tree import listing_once
from ..data.validation import raising_data_errors
from ..engine.checkpointing import class_names
from ..engine.config import ConfigSource, load_config
from ..engine.datasets import build_dataset, data_paths, image_paths, leaf_datasets, metric_configs
from ..engine.distributed import on_main_rank
from ..engine.run_record import is_ema_hook
from ..errors import ConfigError
from ..fileio import PathLike, check_overwrite, expands_home, json_matching, output_file, write_json
from ..inference.backend import is_onnx
from ..inference.load_model import read_whole_model, starter_file_of
from ..inference.onnx_backend import read_metadata
from ..inference.predictor import Predictor, scoring_predictor
from ..inference.stored_config import trained_tile
from ..inference.tiling import needs_tiles
from ..optim import check_mixed_precision, mixed_precision
from ..tasks import PredictionTask, task_of
from ..text import format_list, normalize_name
from .common import build_runner, check_data_exists, job_config, require_parts
from .evaluation_data import OtherData, choose_test_data, dataset_images

_REFUSED_OUT_SUFFIXES = (".pth", ".safetensors", ".pkl", ".pickle", ".py")
_MAX_DRAWING_SIDE = 1600
# Every bundled task's results include one of these, which identifies an earlier --out file.
_KNOWN_METRICS = {"coco/bbox_mAP", "coco/segm_mAP", "aAcc", "accuracy/top1", "retrieval_seconds"}


@expands_home
@listing_once()
def test(
    config: ConfigSource,
    checkpoint: PathLike,
    *,
    work_dir: PathLike | None = None,
    data_root: PathLike | None = None,
    data: PathLike | None = None,
    split: str | None = None,
    label_format: str | None = None,
    columns: Mapping[str, str] | None = None,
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
        checkpoint: A path, a URL or hf://owner/repo/file; an .onnx file; or, for an ImageNet
            config, 'starter'.
        work_dir: For the log. By default the config's, or work_dirs/<its name>.
        data_root: Replaces the config's data folder in every loader and evaluator.
        data: Another labelled dataset to score, in any layout that ``init`` reads.
        split: 'train', 'val' or 'test'. Of ``data``, by default the last of these that it has.
        label_format: Such as 'coco' or 'yolo', where ``data`` holds several formats.
        columns: The titles of the columns of a CSV file in ``data``, by role.
        out: A file for the metrics, as flat JSON.
        show_dir: A folder for an image of each prediction.
        tta: Use test-time augmentation.
        fuse: Fuse the backbone's layers for faster inference.
        cfg_options: Values by dotted key. A new key needs a leading ``+``.
        launcher: none, pytorch, slurm or mpi. By default pytorch under torchrun, else none.
        device: Such as cpu, cuda:1 or mps. By default a GPU if there is one, but never mps.
        runtime: For ONNX, 'onnxruntime' or 'openvino'.
        amp: Mixed precision, on a GPU or a CPU with bfloat16.

    Raises:
        UserError: The config or data are wrong, or the checkpoint does not fit them.
    """
    cfg = job_config(config, cfg_options, data_root, work_dir, launcher, device)
    require_parts(cfg, "test", "test_dataloader", "test_cfg", "test_evaluator")
    if InitialWeights.parse(checkpoint).is_starter:
        checkpoint = starter_file_of(cfg, checkpoint)
    other = OtherData(data, split, label_format, columns)
    if not other.is_given:
        check_data_exists(cfg, ("test",))
    if out is not None:
        out = output_file(
            out, refused=_REFUSED_OUT_SUFFIXES, rule="--out takes a file for the metrics as JSON"
        )
        check_overwrite(out, json_matching(lambda old: _is_test_output(old, Path(cfg.work_dir))))
    if is_onnx(checkpoint):
        if tta or show_dir or cfg.launcher != "none":
            raise ConfigError(
                "An .onnx file is scored in one process, without --tta or --show-dir. "
                "To draw its results, use predict."
            )
        model = Checkpoint(os.fspath(checkpoint), {"meta": read_metadata(checkpoint, runtime)})
    elif runtime:
        raise ConfigError(f"--runtime needs an .onnx file. Export {checkpoint} to one first.")
    else:
        model = Checkpoint.read_metadata(checkpoint)
    choose_test_data(cfg, load_config(config), model, other)
    if is_onnx(checkpoint):
        scores = score_onnx(cfg, checkpoint, runtime, amp, device)
    elif _predict_cuts_tiles(cfg):
        if tta or show_dir or cfg.launcher != "none":
            raise ConfigError(
                "The config's `tile` cuts these images into tiles, which are scored in one "
                "process, without --tta or --show-dir. For whole images, give --cfg-options tile=0."
            )
        warn(f"Large images are scored in tiles, as the config has tile={trained_tile(cfg)}.")
        predictor = scoring_predictor(cfg, checkpoint, device=device, fuse=fuse, amp=amp)
        scores = _score_predictor(cfg, predictor, checkpoint)
    else:
        scores = _score_checkpoint(cfg, checkpoint, show_dir, tta, fuse, amp)
    metrics = {
        # Convert through str, or a float32 93.47 would become 93.47000122070312.
        name: float(str(value)) if math.isfinite(value) else None
        for name, value in scores.items()
        if isinstance(value, Real)
    }
    if out is not None and is_main_process():
        write_json(Path(out), metrics)
    return metrics


test.__test__ = False  # type: ignore[attr-defined]  # Keeps pytest from collecting it as a test.


def _score_checkpoint(
    cfg: Config, checkpoint: PathLike, show_dir: PathLike | None, tta: bool, fuse: bool, amp: bool
) -> dict[str, Any]:
    weights = read_whole_model(cfg, checkpoint)
    task_of(cfg).resolve_classes(cfg, weights)
    cfg.load_from, cfg.resume = weights.name, False
    if tta:
        task_of(cfg).enable_tta(cfg)
    # The EMA weights load without EMAHook, which would swap parameters that fusion replaces.
    cfg.custom_hooks = [hook for hook in cfg.get("custom_hooks") or [] if not is_ema_hook(hook)]
    hooks: list[Hook] = [FuseHook()] if fuse else []
    hooks += _drawing_hooks(cfg, show_dir)
    runner = build_runner(cfg)
    if amp:  # Wrap the step itself, because mmengine's loop turns autocast off.
        model = runner.bare_model
        check_mixed_precision(next(model.parameters()).device.type)
        model.test_step = mixed_precision(model)(model.test_step)
    runner.preloaded = weights
    del weights  # So that its memory is freed once the model has it.
    for hook in hooks:
        runner.register_hook(hook)
    metrics = runner.test()
    _report_count(len(runner.test_dataloader.dataset))
    return metrics


def _report_count(count: int) -> None:
    if is_main_process():  # Not through the log, whose level may hide it.
        print(f"Scored {count:,} images.")


def _is_test_output(contents: dict[str, object], work_dir: Path) -> bool:
    """Return whether a JSON file's contents are metrics from ``test``, and not a user's numbers."""
    if not all(isinstance(value, float | None) for value in contents.values()):
        return False
    if not contents or contents.keys() & _KNOWN_METRICS:  # format_only gives no metrics.
        return True
    # Other metrics' names are unknown until they run, but mmengine logs those of each test.
    for log in work_dir.glob("[0-9]*/[0-9]*.json"):
        with suppress(OSError, ValueError):
            if contents.keys() <= set(json.loads(log.read_bytes())) - {"time", "data_time"}:
                return True
    return False


def _drawing_hooks(cfg: Config, show_dir: PathLike | None) -> list[Hook]:
    if show_dir is None:
        return []
    task = task_of(cfg)
    if isinstance(task, PredictionTask):
        return [DrawPredictionsHook(Path(show_dir), task)]
    task.draw_in_metric(cfg, Path(show_dir))
    return []


def score_onnx(
    cfg: Config, path: PathLike, runtime: str | None, amp: bool = False, device: str | None = None
) -> dict[str, Any]:
    """Score an ONNX file on the config's test data, and return the metrics."""
    graph = scoring_predictor(os.fspath(path), runtime=runtime, amp=amp, device=device)
    return _score_predictor(cfg, graph, path)


def _predict_cuts_tiles(cfg: Config) -> bool:
    """Return whether ``predict`` would cut any test image into tiles, as the config can ask."""
    tile = trained_tile(cfg)
    if not tile:
        return False
    for path in dataset_images(cfg, cfg.test_dataloader.dataset):
        with raising_data_errors(path):
            if needs_tiles(max(read_header(path).stored_size), tile):
                return True
    return False


def _score_predictor(cfg: Config, predictor: Predictor, path: PathLike) -> dict[str, Any]:
    """Score what ``predict`` gives with the model at ``path``."""
    task = task_of(cfg)
    if not isinstance(task, PredictionTask) or predictor.task != task.name:
        raise ConfigError(f"{path} is a {predictor.task}, but the config is for another task.")
    task.resolve_classes(cfg, Checkpoint(str(path), {"meta": {"classes": predictor.classes}}))
    dataset_cfg = next(leaf_datasets(cfg.test_dataloader))
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        dataset = build_dataset(cfg.test_dataloader.dataset)
        classes = class_names(dataset) or predictor.classes
        if list(map(normalize_name, classes)) != list(map(normalize_name, predictor.classes)):
            raise ConfigError(
                f"{path} has the classes {format_list(predictor.classes, 10)}, but the data has "
                f"{format_list(classes, 10)}. Give the config that it was trained with."
            )
        evaluator = Evaluator(metric_configs(cfg.test_evaluator))
        evaluator.dataset_meta = dataset.metainfo
        for index in with_progress(range(len(dataset)), "Scoring"):
            sample = dataset[index]["data_samples"]
            image = read_as_dataset(dataset_cfg, sample.img_path)
            task.record_prediction(sample, predictor(image[..., ::-1]))
            evaluator.process([sample], {})
        metrics = evaluator.evaluate(len(dataset))
    print_log("  ".join(f"{name}: {value}" for name, value in metrics.items()), "current")
    _report_count(len(dataset))
    return metrics


class FuseHook(Hook):
    """Fuses the model once its weights are loaded. The Runner can then only test."""

    def before_test(self, runner: Runner) -> None:
        fuse_in_place(runner.model)


class DrawPredictionsHook(Hook):
    """Draws each test image's ground truth beside its prediction, under the image's own name."""

    def __init__(self, out_dir: Path, task: PredictionTask) -> None:
        self.out_dir = out_dir
        self.task = task

    def before_test(self, runner: Runner) -> None:
        configs = list(leaf_datasets(runner.cfg.test_dataloader))
        self.ignore_exif = configs[0].get("ignore_exif", False)
        self.white = configs[0].get("white", WHITE_16_BIT)
        folders = [path.absolute() for config in configs for path in data_paths(config)]
        in_work_dirs = "work_dirs" in self.out_dir.parts  # The dataset readers skip that folder.
        if not in_work_dirs and any(map(self.out_dir.absolute().is_relative_to, folders)):
            raise ConfigError(
                f"--show-dir {self.out_dir} is among the data. Choose another folder."
            )

        def relative_name(path: Path) -> Path:
            below = [path.relative_to(folder) for folder in folders if path.is_relative_to(folder)]
            return below[0] if below and ".." not in below[0].parts else Path(path.name)

        dataset = runner.test_dataloader.dataset
        paths = image_paths(dataset)
        stems = output_stems(relative_name(Path(path).absolute()) for path in paths)
        self.stems = dict(zip(paths, stems, strict=True))
        on_main_rank(lambda: check_overwrite_images(self.out_dir / f"{s}.png" for s in stems))
        on_main_rank(lambda: mark_as_drawings(self.out_dir))
        self.classes = class_names(dataset) or []

    def after_test_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: object = None,
        outputs: Sequence[BaseDataElement] | None = None,
    ) -> None:
        for sample in outputs or ():
            image = read_image(sample.img_path, self.ignore_exif, self.white)
            tiles = self.task.draw_sample(sample, image, self.classes)
            target = self.out_dir / f"{self.stems[sample.img_path]}.png"
            save_drawing(draw_sheet(tiles.items(), len(tiles), _MAX_DRAWING_SIDE), target)
