"""What the commands do differently for person retrieval."""

from pathlib import Path

from mmengine.config import Config

from ..checkpoint.reading import Checkpoint, CheckpointSource
from ..engine.config_keys import ConfigKey
from ..engine.datasets import dataset_class, metric_configs
from ..errors import ConfigError
from ..tasks import Task


class RetrievalTask(Task):
    backbone_suffix = " (visible stem)"

    def check_export(self) -> None:
        raise ConfigError("This model has two stems, and an export would lack the infrared one.")

    def resolve_classes(self, cfg: Config, checkpoint: CheckpointSource | None) -> None:
        """Size the classifier for the checkpoint's people, or else for the training set's."""
        if checkpoint is not None:
            count = len(Checkpoint.read_metadata(checkpoint).classes or ())
        elif ConfigKey.ACCUMULATE.get(cfg) not in (None, 1):
            raise ConfigError(
                "The triplet loss compares the whole batch, so it cannot be accumulated. To save "
                "memory, use --cfg-options model.backbone.with_cp=True."
            )
        else:
            dataset = cfg.train_dataloader.dataset
            layout = getattr(dataset_class(dataset, cfg.get("default_scope")), "layout", None)
            count = len({s.identity for s in layout(dataset.data_root).training()}) if layout else 0
        cfg.model.num_identities = count or cfg.model.num_identities

    def draw_in_metric(self, cfg: Config, folder: Path) -> None:
        for metric in metric_configs(cfg.test_evaluator):
            metric["show_dir"] = str(folder)
