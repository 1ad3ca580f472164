"""A run of another length than the recipe's gets the recipe's schedule, in proportion."""

import pytest
from mmengine.config import Config

import mmscformer
from mmscformer.engine.schedule import fit_schedule

from ..helpers import config, saved
from .toy import toy_config

COCO = "maskrcnn_scformer_l_1x_coco"


@pytest.mark.parametrize(
    ("name", "epochs", "decay_options", "milestones", "end"),
    [
        (COCO, 12, {}, [8, 11], 12),
        (COCO, 24, {}, [16, 22], 24),
        (COCO, 24, dict(end=24), [16, 22], 24),
        (COCO, 24, dict(milestones=[20, 23]), [20, 23], 24),
        (COCO, 6, {}, [4, 6], 6),
        (COCO, 6, dict(milestones=[3, 5]), [3, 5], 6),
        ("maskrcnn_scformer_l_3x_coco", 72, {}, [54, 66], 72),
        ("agw_scformer_l_sysu", 162, {}, [40, 100], None),
    ],
)
def test_the_recipes_milestones_move_and_the_users_stay(
    name, epochs, decay_options, milestones, end
):
    cfg = config(name, {"train_cfg.max_epochs": epochs})
    cfg.param_scheduler[1].update(decay_options)
    for _ in range(2):  # The run's copy of its config is trained again, to resume.
        fit_schedule(cfg)
        warm_up, decay = cfg.param_scheduler
        assert (decay.milestones, decay.get("end")) == (milestones, end)
        assert warm_up == config(name).param_scheduler[0]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(2000, [(0, 100, None), (100, 1000, None), (1000, 2000, 1000)]), (50, None)],
)
def test_a_schedule_of_several_parts_keeps_its_shape(steps, expected):
    parts = [
        dict(type="LinearLR", begin=0, end=100, by_epoch=False),
        dict(type="ConstantLR", begin=100, end=500, by_epoch=False),
        dict(type="CosineAnnealingLR", begin=500, end=1000, T_max=500, by_epoch=False),
    ]
    cfg = Config(dict(param_scheduler=parts, train_cfg=dict(max_iters=steps)))
    cfg.recipe_schedule = dict(max_iters=1000)
    fit_schedule(cfg)
    if expected is None:
        assert cfg.param_scheduler == parts
    else:
        assert [(p.begin, p.end, p.get("T_max")) for p in cfg.param_scheduler] == expected


def test_a_doubled_run_has_its_learning_rates_twice_as_long():
    cfg = toy_config("epoch", {"train_cfg.max_epochs": 8, "default_hooks.checkpoint.interval": 1})
    cfg.recipe_schedule = dict(max_epochs=4, milestones=[2, 3])
    mmscformer.train(cfg)
    rates = [saved(f"run/epoch_{n}.pth")["optimizer"]["param_groups"][0]["lr"] for n in (3, 4, 6)]
    assert rates == pytest.approx([0.05, 0.005, 0.0005])
