from collections import Counter

import pytest
import torch
from mmengine.registry import MODELS, DefaultScope

import mmscformer
from mmscformer.cli.arguments import parse_options
from mmscformer.engine.config import bundled_configs
from mmscformer.errors import ConfigError

from .helpers import VARIANTS, config, tiny_config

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
    starter = dict(type="Pretrained", checkpoint="starter")
    assert cfg.model.backbone == dict(
        type="SCFormer", arch=arch, norm_cfg=dict(type="SyncBN"), init_cfg=starter
    )
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = MODELS.build(cfg.model).eval()
    assert model.extract_feat(torch.zeros(1, 3, 32, 32))[0].shape == (1, 256, 8, 8)
    if name in WHOLE_MODEL_PARAMETERS:
        assert sum(p.numel() for p in model.parameters()) == WHOLE_MODEL_PARAMETERS[name]


def test_coco_recipe():
    cfg = config("maskrcnn_scformer_l_1x_coco")
    assert cfg.optim_wrapper.type == "OptimWrapper"
    assert not cfg.optim_wrapper.get("clip_grad")
    assert cfg.optim_wrapper.optimizer == ADAMW
    assert (cfg.train_dataloader.batch_size, cfg.auto_scale_lr.base_batch_size) == (2, 16)
    assert cfg.train_cfg.max_epochs == 12
    warm_up, decay = cfg.param_scheduler
    assert (warm_up.start_factor, warm_up.end, warm_up.by_epoch) == (1e-3, 500, False)
    assert (decay.milestones, decay.gamma, decay.by_epoch) == ([8, 11], 0.1, True)
    training = steps(cfg.train_dataloader.dataset.pipeline)
    assert training["Resize"].scale == (1333, 800)
    assert training["Resize"].keep_ratio
    assert training["RandomFlip"].prob == 0.5
    assert cfg.model.data_preprocessor.pad_size_divisor == 32
    assert cfg.train_dataloader.dataset.data_root == "data/coco/"


def test_ade20k_recipe():
    cfg = config("fpn_scformer_l_40k_ade20k")
    assert cfg.optim_wrapper.type == "OptimWrapper"
    assert cfg.optim_wrapper.optimizer == ADAMW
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
    assert training["RandomCrop"].cat_max_ratio == 0.75
    assert "PhotoMetricDistortion" in training


@pytest.mark.parametrize("split", ["val", "test"])
def test_ade20k_stretches_the_image_and_not_the_labels(shared_data, split):
    from mmseg.registry import DATASETS
    from PIL import Image

    cfg = config("fpn_scformer_l_40k_ade20k", data_root=shared_data / "ade/ADEChallengeData2016")
    with DefaultScope.overwrite_default_scope("mmseg"):
        sample = DATASETS.build(cfg[f"{split}_dataloader"].dataset)[0]
    height, width = sample["inputs"].shape[1:]
    assert min(height, width) == 512
    assert max(height, width) % 32 == 0
    with Image.open(sample["data_samples"].img_path) as image:
        assert sample["data_samples"].gt_sem_seg.shape == image.size[::-1]


def test_upernet_recipe():
    cfg = config("upernet_iformer_s_160k_ade20k", {"model.backbone.out_norm": False})
    with DefaultScope.overwrite_default_scope("mmseg"), torch.device("meta"):
        model = MODELS.build(cfg.model)
    assert sum(p.numel() for p in model.parameters()) == 49_165_612
    assert cfg.optim_wrapper.optimizer == dict(type="AdamW", lr=6e-5, weight_decay=0.01)
    assert (cfg.train_cfg.max_iters, cfg.auto_scale_lr.base_batch_size) == (160_000, 16)
    assert (cfg.param_scheduler[0].end, cfg.param_scheduler[1].power) == (1500, 1)
    assert (model.auxiliary_head.in_index, model.auxiliary_head.loss_decode.loss_weight) == (2, 0.4)
    scales, flips, *_ = cfg.tta_pipeline[1].transforms
    assert (scales[0].scale_factor, scales[-1].scale_factor, len(flips)) == (0.5, 1.75, 2)


def test_upernet_at_a_batch_of_1_gets_a_remedy_that_works(shapes):
    cfg = tiny_config("seg", shapes, {"train_dataloader.batch_size": 1, "train_cfg.max_iters": 1})
    cfg.model.neck = None
    cfg.model.decode_head = config("upernet_scformer_l_160k_ade20k").model.decode_head
    cfg.model.decode_head.update(in_channels=[8, 8, 16, 16], channels=64, num_classes=4)
    with pytest.raises(ConfigError, match="batch_size to 2 or more") as raised:
        mmscformer.train(cfg)
    remedy = parse_options(str(raised.value).partition("--cfg-options")[2].split())
    assert mmscformer.train(cfg, cfg_options=remedy).iter == 1


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("scformer_ml_conv7_only", {"Conv2d": 18}),
        ("scformer_ml_sca_last", {"Conv2d": 14, "SpatialCoordinationAttention": 4}),
        (
            "scformer_ml_no_sffn",
            {"InceptionLocalRepresentation": 9, "SpatialCoordinationAttention": 9},
        ),
        (
            "scformer_ml_shallow",
            {"InceptionLocalRepresentation": 9, "SpatialCoordinationAttention": 9},
        ),
        (
            "scformer_ml_square_pools",
            {"InceptionLocalRepresentation": 11, "SpatialCoordinationAttention": 11},
        ),
        ("iformer_s_no_pooling", {"InceptionMixer": 18}),
        ("iformer_s_5x5", {"InceptionMixer": 18}),
    ],
)
def test_ablations(name, counts):
    backbone = MODELS.build(config(f"ablations/{name}").model.backbone).eval()
    mixers = [block.mixer for stage in range(4) for block in backbone.blocks_of(stage)]
    assert Counter(type(mixer).__name__ for mixer in mixers) == counts
    assert backbone.arch_record["name"] is None
    assert backbone(torch.zeros(1, 3, 32, 32))[0].isfinite().all()


def test_each_ablation_changes_what_its_name_says():
    def built(name):
        with torch.device("meta"):
            return MODELS.build(config(name).model.backbone)

    def depthwise_kernels(part):
        convs = [module for module in part.modules() if isinstance(module, torch.nn.Conv2d)]
        return {conv.kernel_size for conv in convs if conv.groups > 1}

    assert depthwise_kernels(built("iformer_s_300e_in1k")) == {(3, 3)}
    assert depthwise_kernels(built("ablations/iformer_s_5x5")) == {(5, 5)}
    assert max(built("iformer_s_300e_in1k").arch.attention_strides) > 1
    assert set(built("ablations/iformer_s_no_pooling").arch.attention_strides) == {1}
    assert depthwise_kernels(built("ablations/scformer_ml_shallow").stages[0].blocks[0].ffn)
    assert not depthwise_kernels(built("ablations/scformer_ml_no_sffn").stages[0].blocks[0].ffn)


def test_a_list_given_for_a_tuple_becomes_one():
    options = parse_options(["val_dataloader.dataset.pipeline.1.scale=320,192"])
    cfg = config("fpn_scformer_l_40k_ade20k", options)
    assert cfg.val_dataloader.dataset.pipeline[1].scale == (320, 192)
