"""The two data sets, for a config."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config
from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS

from ..config.datasets import dataset_class
from ..data.pictures import WHITE_16_BIT
from ..data.transforms import with_our_loader
from ..errors import ConfigError, DataError, some_of
from ..weights import Checkpoint, CheckpointSource
from .layouts import Layout, LlcmLayout, SysuLayout


class _People(BaseDataset):
    """With ``test_mode``, every picture of the test people: the metric draws the galleries."""

    layout: type[Layout]

    def __init__(self, data_root: str, pipeline: Sequence[Any] = (), **kwargs: Any) -> None:
        steps = with_our_loader(pipeline, False, WHITE_16_BIT)
        super().__init__(data_root=data_root, pipeline=steps, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        layout = self.layout(self.data_root)
        if self.test_mode:
            return [{"img_path": shot.path, "shot": tuple(shot)} for shot in layout.testing()]
        shots = layout.training()
        seen = [{s.identity for s in shots if s.infrared == each} for each in (False, True)]
        if lopsided := sorted(seen[0] ^ seen[1]):
            raise DataError(
                f"In {layout.root}, the training people {some_of(map(str, lopsided))} lack either "
                "visible or infrared pictures. Restore those, or take the people off the lists."
            )
        labels = {identity: label for label, identity in enumerate(sorted(seen[0]))}
        self._metainfo["classes"] = [f"{identity:04d}" for identity in labels]
        return [
            {"img_path": s.path, "shot": tuple(s), "gt_label": labels[s.identity]} for s in shots
        ]


@DATASETS.register_module()
class SYSUMM01(_People):
    layout = SysuLayout


@DATASETS.register_module()
class LLCM(_People):
    layout = LlcmLayout


def settle_identities(cfg: Config, checkpoint: CheckpointSource | None) -> None:
    """Size the classifier for the checkpoint's people, or else for the training set's."""
    if checkpoint is not None:
        count = len(Checkpoint.outline(checkpoint).classes or ())
    elif cfg.get("accumulate") not in (None, 1):
        raise ConfigError(
            "The triplet loss compares the whole batch, so it cannot be accumulated. To save "
            "memory, use --cfg-options model.backbone.with_cp=True."
        )
    else:
        dataset = cfg.train_dataloader.dataset
        layout = getattr(dataset_class(dataset, cfg.get("default_scope")), "layout", None)
        count = len({s.identity for s in layout(dataset.data_root).training()}) if layout else 0
    cfg.model.num_identities = count or cfg.model.num_identities
