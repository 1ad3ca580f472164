import json
import math
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from mmengine.registry import MODELS, DefaultScope
from mmpretrain.structures import DataSample

import mmscformer
from mmscformer.cli import main
from mmscformer.errors import ConfigError, DataError
from mmscformer.reid.datasets import LLCM, SYSUMM01
from mmscformer.reid.model import weighted_triplet_loss
from mmscformer.reid.sampler import IdentityBatchSampler
from mmscformer.signals import TrainingStopped

from ..engine.faults import fault, train_in_subprocess
from ..helpers import TINY_IFORMER, assert_same_tensors, config, saved, tiny_backbone
from .people import draw_llcm, draw_sysu, small_agw


@pytest.fixture(scope="module")
def sysu(tmp_path_factory):
    return draw_sysu(tmp_path_factory.mktemp("sysu"))


def test_the_triplet_loss_by_hand():
    features = torch.tensor([[0.0], [1.0], [3.0]], requires_grad=True)
    e = math.e
    positive = e / (1 + e)  # Over the distances 0 and 1.
    margins = [positive - 3, positive - 2, -(3 / e**3 + 2 / e**2) / (1 / e**3 + 1 / e**2)]
    loss = weighted_triplet_loss(features, torch.tensor([5, 5, 6]))
    assert loss.item() == pytest.approx(sum(math.log1p(e**margin) for margin in margins) / 3)
    loss.backward()
    assert features.grad.isfinite().all()  # A distance of 0 has no derivative.


def test_processes_share_each_step_of_whole_distinct_people(sysu):
    dataset = SYSUMM01(str(sysu))

    def batches(size, rank=0, world_size=1, epoch=0):
        sampler = SimpleNamespace(
            dataset=dataset, seed=3, epoch=epoch, rank=rank, world_size=world_size
        )
        return list(IdentityBatchSampler(sampler, size))

    whole = batches(32)
    assert [a + b for a, b in zip(batches(16, 0, 2), batches(16, 1, 2), strict=True)] == whole
    assert batches(32, epoch=1) != whole
    for batch in whole:
        shots = [dataset.get_data_info(index)["shot"] for index in batch]
        counts = Counter((identity, infrared) for _, identity, _, infrared in shots)
        assert list(counts.values()) == [4] * 8
        assert len({person for person, _ in counts}) == 4
    for size in (4, 8, 72):
        with pytest.raises(ConfigError, match="does not fit"):
            batches(size)


@pytest.mark.parametrize("family", ["SCFormer", "IFormer"])
def test_both_stems_start_from_the_weights_and_each_sees_its_own_images(family):
    trained = tiny_backbone(family)
    torch.save(trained.state_dict(), "w.pth")
    backbone = dict(type=family, arch=vars(trained.arch), out_indices=3)
    backbone["init_cfg"] = dict(type="Pretrained", checkpoint="w.pth")
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = MODELS.build(dict(type="AGW", backbone=backbone, num_identities=3)).eval()
    model.init_weights()
    assert_same_tensors(model.infrared_stem.state_dict(), trained.stem_module().state_dict())
    kinds, x = [True, False, False, True, False], torch.randn(5, 3, 64, 32)
    samples = [DataSample(metainfo=dict(shot=("", 0, 0, kind))) for kind in kinds]
    pooled = trained.eval()(x)[-1].clamp_min(1e-6).pow(3).mean((2, 3)).pow(1 / 3)
    before = model(x, samples)
    torch.testing.assert_close(before, torch.nn.functional.normalize(pooled))
    next(model.infrared_stem.parameters()).data *= -1
    assert ((model(x, samples) - before).norm(dim=1) > 1e-5).tolist() == kinds


def test_the_recipe():
    cfg = config("agw_scformer_l_llcm")
    assert cfg.optim_wrapper.optimizer == dict(
        type="SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4
    )
    assert (cfg.train_cfg.max_epochs, cfg.train_dataloader.batch_size) == (81, 64)
    assert (cfg.param_scheduler[0].end, cfg.param_scheduler[1].milestones) == (10, [20, 50])
    assert cfg.train_dataloader.dataset.pipeline[4].erase_prob == 0.5
    assert "RandomErasing" not in str(config("agw_scformer_l_sysu").train_dataloader)


def test_training_resumes_bit_for_bit_and_testing_agrees_and_draws(sysu):
    runner = mmscformer.train(small_agw(sysu), work_dir="whole")
    lrs = {round(group["initial_lr"], 4) for group in runner.optim_wrapper.optimizer.param_groups}
    assert lrs == {0.1, 0.01}
    assert not runner.model.neck.bias.any()
    with pytest.raises(TrainingStopped):
        mmscformer.train(
            small_agw(sysu, options={"+custom_hooks": [fault("sigterm", 4)]}), work_dir="run"
        )
    mmscformer.train(small_agw(sysu), work_dir="run", resume=True)
    assert_same_tensors(
        saved("run/epoch_2.pth")["state_dict"], saved("whole/epoch_2.pth")["state_dict"]
    )
    metrics = mmscformer.test(small_agw(sysu), "run/epoch_2.pth", show_dir="shown")
    assert metrics["sysu_indoor/mAP"] == pytest.approx(
        runner.train_loop.metrics["sysu_indoor/mAP"], abs=0.5
    )
    assert metrics["retrieval_seconds"] > 0
    assert sorted(path.name for path in Path("shown").iterdir()) == [
        "sysu_all.png",
        "sysu_indoor.png",
    ]


def test_llcm_trains_over_iformer_and_reaches_the_table(capsys):
    cfg = small_agw(draw_llcm("llcm"), "llcm", {"train_cfg.max_epochs": 1})
    cfg.model.backbone = dict(type="IFormer", arch=TINY_IFORMER, out_indices=3)
    cfg.dump("agw.py")
    assert main(["train", "agw.py", "--work-dir", "run"]) == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("  mmscformer test agw.py")
    record = json.loads(Path("run/run.json").read_text())
    metrics = record["metrics"]
    assert record["samples"] == {"train": 36, "val": 3 * 17}
    Path("run/run.json").write_text(json.dumps({**record, "arch": dict(type="SCFormer", name="l")}))
    cell = mmscformer.gather_table("run").tables["retrieval"]["scformer_l"]["LLCM IR to VIS mAP"]
    assert (cell["paper"], cell["ours"]) == (65.2, round(metrics["llcm_ir_to_vis/mAP"], 2))


@pytest.mark.parametrize(("gpus", "batch_size"), [(2, 32), (3, 21), (5, 13), (8, 8)])
def test_the_processes_share_the_recipes_eight_people(gpus, batch_size):
    shots = [("", person, 1, infrared) for person in range(80) for infrared in (False, True) * 4]
    dataset = mock.MagicMock(get_data_info=lambda i: {"shot": shots[i]})
    dataset.__len__.return_value = len(shots)
    batches = []
    for rank in range(gpus):
        sampler = SimpleNamespace(dataset=dataset, world_size=gpus, rank=rank, seed=0, epoch=0)
        batches.append([shots[i] for i in next(iter(IdentityBatchSampler(sampler, batch_size)))])
    assert [len(batch) for batch in batches] == [batch_size] * gpus
    assert len({person for batch in batches for _, person, *_ in batch}) == 8 + (gpus == 5)
    assert len(IdentityBatchSampler(sampler, batch_size)) == 10 + (gpus == 3)  # Of 640 images.
    assert all({infrared for *_, infrared in batch} == {False, True} for batch in batches)


@pytest.mark.process
def test_two_processes_get_the_triplet_gradient_of_the_total_batch(sysu):
    def one_step(ranks):
        options = {
            "model.backbone.norm_cfg": dict(type="GN", num_groups=2),
            "train_dataloader.batch_size": 32 // ranks,
        }
        cfg = small_agw(sysu, options=options)
        # The identity loss is silenced: on CPUs, its BatchNorm sees each process's batch alone.
        silence = [fault("zero_classifier", 0, rank=rank) for rank in range(ranks)]
        cfg.custom_hooks = [*silence, dict(type="SaveEachRank")]
        cfg.train_cfg = dict(by_epoch=False, max_iters=1)
        cfg.param_scheduler = cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        # The test pipeline has no random augmentation.
        cfg.train_dataloader.dataset.pipeline = cfg.test_dataloader.dataset.pipeline
        cfg.optim_wrapper.optimizer.update(lr=10, weight_decay=0)
        assert train_in_subprocess(cfg, ranks, work_dir=f"run{ranks}") in (0, [0, 0])
        return saved(f"run{ranks}/rank0.pt")["backbone.stem.0.conv.weight"]

    torch.testing.assert_close(one_step(2), one_step(1), atol=1e-4, rtol=0)


def rewrite(name, text):
    return lambda: Path("set", name).write_text(text)


@pytest.mark.parametrize(
    ("dataset", "damage", "message"),
    [
        (SYSUMM01, lambda: shutil.rmtree("set/cam6"), r"lacks cam6[\s\S]*is laid out as"),
        (SYSUMM01, rewrite("exp/val_id.txt", "3;4"), "comma-separated numbers, not '3;4'"),
        (SYSUMM01, rewrite("exp/val_id.txt", "3,77"), "listed people 0077"),
        (SYSUMM01, rewrite("exp/val_id.txt", "5"), "5 for both training and testing"),
        (SYSUMM01, lambda: [shutil.rmtree(f"set/cam{c}/0001") for c in (3, 6)], "people 1 lack"),
        (LLCM, rewrite("idx/train_nir.txt", "\nnir/0000/0001.jpg"), "line 2: expected a path and"),
        (LLCM, lambda: Path("set/vis/0001/0002.jpg").unlink(), "line 5: there is no file"),
    ],
)
def test_a_wrong_layout_is_explained(dataset, damage, message):
    (draw_sysu if dataset is SYSUMM01 else draw_llcm)("set", train=4, test=1)
    damage()
    with pytest.raises(DataError, match=message):
        dataset("set")


def test_a_nested_folder_is_pointed_out_and_lists_from_windows_are_read():
    root = draw_llcm("outer/LLCM", train=2, test=1)
    with pytest.raises(DataError, match="Try --data-root outer/LLCM"):
        LLCM("outer")
    expected, path = LLCM(str(root)).load_data_list(), root / "idx/train_vis.txt"
    path.write_text(path.read_text().replace("/", "\\"), "utf-8-sig", newline="\r\n")
    assert LLCM(str(root)).load_data_list() == expected


@pytest.mark.slow
def test_training_lifts_rank_1_far_above_chance_on_unseen_people():
    """Chance is 1 in 40. docs/results.md has the figures."""
    options = {
        "model.backbone.arch.channels": (16, 32, 64, 64),
        "model.backbone.arch.depths": (2, 2, 2, 1),
        "train_dataloader.batch_size": 64,
        "train_cfg": dict(max_epochs=12, val_interval=12),
        "param_scheduler.0.end": 2,
        "param_scheduler.1.milestones": [9, 11],
        "optim_wrapper.paramwise_cfg": None,  # One learning rate: nothing is pretrained.
    }
    root = draw_sysu("set", train=150, test=40)
    untrained = small_agw(
        root, options=options | {"train_cfg": dict(max_epochs=1), "optim_wrapper.optimizer.lr": 0.0}
    )
    before, after = (
        mmscformer.train(cfg, work_dir=name).train_loop.metrics
        for name, cfg in (("before", untrained), ("after", small_agw(root, options=options)))
    )
    print(before, after)
    assert before["sysu_all/rank-1"] < 15
    assert after["sysu_all/rank-1"] > 50
