import pytest
import torch
from mmengine.registry import MODELS, DefaultScope

from mmscformer.engine.config import bundled_configs

from .helpers import VARIANTS, config

WHOLE_MODEL_PARAMETERS = {
    "maskrcnn_scformer_m_1x_coco": 31_524_000,
    "maskrcnn_scformer_ml_1x_coco": 42_663_479,
    "maskrcnn_scformer_l_1x_coco": 51_051_514,
    "fpn_scformer_m_40k_ade20k": 15_623_238,
    "fpn_scformer_ml_40k_ade20k": 26_762_717,
    "fpn_scformer_l_40k_ade20k": 35_150_752,
}
ADAMW = dict(type="AdamW", lr=2e-4, weight_decay=1e-4)


def steps(pipeline):
    return {step["type"]: step for step in pipeline}


@pytest.mark.parametrize("arch", VARIANTS)
@pytest.mark.parametrize("name", ["maskrcnn_scformer_{}_1x_coco", "fpn_scformer_{}_40k_ade20k"])
def test_every_variant_builds(name, arch):
    name = name.format(arch)
    assert name in bundled_configs()
    cfg = config(name)
    assert cfg.model.backbone == dict(type="SCFormer", arch=arch, norm_cfg=dict(type="SyncBN"))
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build(cfg.model).eval()
    assert model.extract_feat(torch.zeros(1, 3, 32, 32))[0].shape == (1, 256, 8, 8)
    if name in WHOLE_MODEL_PARAMETERS:
        assert sum(p.numel() for p in model.parameters()) == WHOLE_MODEL_PARAMETERS[name]


def test_coco_recipe():
    cfg = config("maskrcnn_scformer_l_1x_coco")
    assert cfg.optim_wrapper.type == "OptimWrapper" and not cfg.optim_wrapper.get("clip_grad")
    assert cfg.optim_wrapper.optimizer == ADAMW
    assert (cfg.train_dataloader.batch_size, cfg.auto_scale_lr.base_batch_size) == (2, 16)
    assert cfg.train_cfg.max_epochs == 12
    warm_up, decay = cfg.param_scheduler
    assert (warm_up.start_factor, warm_up.end, warm_up.by_epoch) == (1e-3, 500, False)
    assert (decay.milestones, decay.gamma, decay.by_epoch) == ([8, 11], 0.1, True)
    training = steps(cfg.train_dataloader.dataset.pipeline)
    assert training["Resize"].scale == (1333, 800) and training["Resize"].keep_ratio
    assert training["RandomFlip"].prob == 0.5
    assert cfg.model.data_preprocessor.pad_size_divisor == 32
    assert cfg.train_dataloader.dataset.data_root == "data/coco/"


def test_ade20k_recipe():
    cfg = config("fpn_scformer_l_40k_ade20k")
    assert cfg.optim_wrapper.type == "OptimWrapper" and cfg.optim_wrapper.optimizer == ADAMW
    assert (cfg.train_dataloader.batch_size, cfg.auto_scale_lr.base_batch_size) == (4, 32)
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (40_000, 4_000)
    assert cfg.param_scheduler == [dict(type="PolyLR", power=0.9, eta_min=0, by_epoch=False)]
    dataset = cfg.train_dataloader.dataset
    assert (dataset.type, dataset.data_root) == (
        "CheckedADE20KDataset",
        "data/ade/ADEChallengeData2016",
    )
    training = steps(dataset.pipeline)
    assert training["RandomResize"].ratio_range == (0.5, 2.0)
    assert training["RandomCrop"].cat_max_ratio == 0.75 and "PhotoMetricDistortion" in training


@pytest.mark.parametrize("split", ["val", "test"])
def test_ade20k_stretches_the_picture_and_not_the_labels(shared_data, split):
    from mmseg.registry import DATASETS
    from PIL import Image

    cfg = config("fpn_scformer_l_40k_ade20k", data_root=shared_data / "ade/ADEChallengeData2016")
    with DefaultScope.overwrite_default_scope("mmseg"):
        sample = DATASETS.build(cfg[f"{split}_dataloader"].dataset)[0]
    height, width = sample["inputs"].shape[1:]
    assert min(height, width) == 512 and max(height, width) % 32 == 0
    with Image.open(sample["data_samples"].img_path) as picture:
        assert sample["data_samples"].gt_sem_seg.shape == picture.size[::-1]
