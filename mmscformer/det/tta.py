"""Test-time augmentation for detectors."""

from mmengine.config import Config

from ..config.datasets import leaf_datasets
from ..errors import ConfigError
from ..tasks.interface import configured_tta

_META_KEYS = (
    "img_id",
    "img_path",
    "ori_shape",
    "img_shape",
    "scale_factor",
    "flip",
    "flip_direction",
)


def enable_flip_tta(cfg: Config) -> None:
    """Merge the boxes found in each picture and its mirror image, unless the config has a TTA."""
    if "tta_model" not in cfg:
        if cfg.model.get("mask_head") or cfg.model.get("roi_head", {}).get("mask_head"):
            raise ConfigError(
                "mmdet's test-time augmentation merges boxes only, and this model predicts masks. "
                "Leave out --tta."
            )
        merging = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=100)
        cfg.tta_model = dict(type="DetTTAModel", tta_cfg=merging)
    if "tta_pipeline" not in cfg:
        *loading, _ = next(leaf_datasets(cfg.test_dataloader)).pipeline
        flips = [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)]
        pack = [dict(type="PackDetInputs", meta_keys=_META_KEYS)]
        cfg.tta_pipeline = [*loading, dict(type="TestTimeAug", transforms=[flips, pack])]
    configured_tta(cfg)
