"""Scores an ONNX file with a config's data and metrics, resizing as its metadata says."""

from typing import Any

from mmengine.config import Config
from mmengine.evaluator import Evaluator
from mmengine.logging import print_log
from mmengine.registry import DefaultScope

from ..class_names import normal_name
from ..config.datasets import leaf_datasets, metric_configs
from ..data.pictures import read_as_dataset
from ..data.progress import with_progress
from ..engine.checkpoint_format import class_names
from ..engine.datasets import build_dataset
from ..errors import ConfigError, some_of
from ..files import PathLike
from ..inference.onnx_backend import OnnxBackend
from ..tasks import task_of
from ..weights import Checkpoint


def score_graph(
    cfg: Config, path: PathLike, runtime: str | None, amp: bool = False
) -> dict[str, Any]:
    graph, task = OnnxBackend(path, runtime, 1, None, amp=amp), task_of(cfg)
    if graph.task != task.name or task.record_prediction is None:
        raise ConfigError(f"{path} is a {graph.task}, and the config is not for one.")
    task.settle_classes(cfg, Checkpoint(str(path), {"meta": {"classes": graph.classes}}))
    reading = next(leaf_datasets(cfg.test_dataloader))
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        dataset = build_dataset(cfg.test_dataloader.dataset)
        classes = class_names(dataset) or graph.classes
        if list(map(normal_name, classes)) != list(map(normal_name, graph.classes)):
            raise ConfigError(
                f"{path} has the classes {some_of(graph.classes, 10)}, and the data "
                f"{some_of(classes, 10)}. Give the config that it was trained with."
            )
        evaluator = Evaluator(metric_configs(cfg.test_evaluator))
        evaluator.dataset_meta = dataset.metainfo
        for index in with_progress(range(len(dataset)), "Scoring"):
            sample = dataset[index]["data_samples"]
            picture = read_as_dataset(reading, sample.img_path)
            task.record_prediction(sample, graph.predict([picture], 0, len(classes))[0])
            evaluator.process([sample], {})
        metrics = evaluator.evaluate(len(dataset))
    print_log("  ".join(f"{name}: {value}" for name, value in metrics.items()), "current")
    return metrics
