import pytest
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope
from torch import nn

import mmscformer
from mmscformer.errors import ConfigError

from .helpers import TINY_ARCH, tiny_backbone, tiny_config

ADAMW = dict(type="AdamW", lr=1.0, weight_decay=0.1)


def model_of(backbone):
    return nn.ModuleDict(dict(backbone=backbone, head=nn.Linear(2, 2)))


def groups_of(model, constructor="StagedLayerDecay", **paramwise):
    settings = dict(optimizer=ADAMW, constructor=constructor, paramwise_cfg=paramwise)
    groups = build_optim_wrapper(model, settings).optimizer.param_groups
    group_of = {param: group for group in groups for param in group["params"]}
    return {key: group_of[param] for key, param in model.named_parameters()}


@pytest.mark.parametrize(
    ("family", "below_the_head"),
    [
        (
            "SCFormer",  # Its stages have 2, 1, 1 and 2 blocks.
            {
                "stem.1.conv.weight": 7,
                "stages.0.blocks.1.norm1.bias": 5,
                "stages.1.downsample.conv.weight": 4,
                "stages.1.blocks.0.ffn.expand.weight": 4,
                "stages.3.blocks.1.mixer.temperature": 1,
                "out_norms.0.weight": 0,
            },
        ),
        (
            "IFormer",  # Its stages have 1, 1, 2 and 1 blocks.
            {
                "patch_embed.proj1.weight": 6,
                "pos_embed1": 5,
                "patch_embed3.proj.weight": 3,
                "blocks3.1.mlp.fc1.weight": 2,
                "blocks4.0.layer_scale_1": 1,
            },
        ),
    ],
)
def test_each_block_is_a_layer(family, below_the_head):
    groups = groups_of(model_of(tiny_backbone(family)), decay_rate=0.5)
    lrs = {key: groups[f"backbone.{key}"]["lr"] for key in below_the_head}
    assert lrs == {key: 0.5**count for key, count in below_the_head.items()}
    assert (groups["head.weight"]["lr"], groups["head.weight"]["weight_decay"]) == (1, 0.1)
    not_decayed = [key for key in groups if key.endswith(("bias", "temperature", "pos_embed1"))]
    assert {groups[key]["weight_decay"] for key in not_decayed} == {0}


def test_blocks_are_spread_over_fewer_layers():
    groups = groups_of(model_of(tiny_backbone("SCFormer")), layer_decay_rate=0.5, num_layers=2)
    lrs = [group["lr"] for key, group in groups.items() if key.endswith("ffn.reduce.weight")]
    assert lrs == [0.25] * 3 + [0.5] * 3
    assert groups["backbone.stem.0.conv.weight"]["lr"] == 0.125


def test_stages_get_the_learning_rates_that_mmdet_gives_convnext():
    from mmdet.engine import LearningRateDecayOptimizerConstructor

    model = model_of(type("ConvNeXt", (mmscformer.SCFormer,), {})(TINY_ARCH))
    settings = dict(decay_rate=0.9, decay_type="stage_wise", num_layers=12)
    ours = groups_of(model, **settings)
    theirs = groups_of(model, LearningRateDecayOptimizerConstructor, **settings)
    keys = [key for key in ours if ".stem." not in key]  # mmdet expects another name for the stem.
    assert [ours[key]["lr"] for key in keys] == pytest.approx([theirs[key]["lr"] for key in keys])


def test_mmpretrains_constructor_gives_the_same_learning_rates():
    from mmpretrain.engine import LearningRateDecayOptimWrapperConstructor
    from mmpretrain.models import ImageClassifier

    head = dict(type="LinearClsHead", num_classes=2, in_channels=16)
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = ImageClassifier(tiny_backbone("SCFormer", out_indices=-1), head=head)
    ours = groups_of(model, layer_decay_rate=0.5)
    theirs = groups_of(model, LearningRateDecayOptimWrapperConstructor, layer_decay_rate=0.5)
    assert [group["lr"] for group in ours.values()] == [group["lr"] for group in theirs.values()]


def test_our_runner_serves_the_toolboxes_constructor(shapes):
    cfg = tiny_config("seg", shapes, {"train_cfg.max_iters": 3})
    cfg.optim_wrapper.constructor = "LearningRateDecayOptimizerConstructor"
    cfg.optim_wrapper.paramwise_cfg = dict(decay_rate=0.5, decay_type="stage_wise")
    groups = mmscformer.train(cfg, work_dir="run").optim_wrapper.optimizer.param_groups
    assert groups[0]["initial_lr"] == groups[-1]["initial_lr"] / 32


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(num_layers=6), "decay_rate"),
        (dict(decay_rate=0.9, decay_type="stagewise"), "decay_type"),
        (dict(decay_rate=0.9, decay_type="stage_wise", num_layers=2), "num_layers must be 4"),
        (dict(decay_rate=0.9), "no SCFormer"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        groups_of(model_of(nn.Linear(2, 2)), **settings)
