"""With no flags, a recipe starts from weights and updates on its own total batch."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine.config import Config
from mmengine.logging import MessageHub

import mmscformer
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.cli import main
from mmscformer.engine import logs
from mmscformer.engine.batches import with_accumulation
from mmscformer.engine.config import bundled_configs
from mmscformer.errors import CheckpointError
from mmscformer.signals import TrainingStopped

from ..helpers import REPO, assert_same_tensors, config, tiny_config
from .faults import fault
from .test_accumulation import RECIPE, assert_same_run
from .toy import toy_config

FINE_TUNING = [name for name in bundled_configs() if "in1k" not in name]
STARTER = dict(type="Pretrained", checkpoint="starter")


def recipe_config(faults=(), **keys):
    """A recipe with a total batch of 4, in batches of 1."""
    cfg = toy_config("iter", RECIPE | {"train_dataloader.batch_size": 1}, faults)
    cfg.merge_from_dict({"default_batch_size": 1, **keys})
    return cfg


@pytest.mark.parametrize("name", FINE_TUNING)
def test_every_dense_and_retrieval_config_has_both_defaults(name):
    cfg = config(name)
    assert cfg.model.backbone.init_cfg == STARTER
    for gpus in (1, 2, 4, 8) if name.startswith("agw") else (1, 2, 4, 8, 16):
        settings = dict(cfg=cfg, world_size=gpus, auto_scale_lr=cfg.auto_scale_lr)
        runner = SimpleNamespace(model=torch.nn.Identity(), **settings)
        loader, micro_batches = with_accumulation(runner, cfg.train_dataloader)
        assert gpus * loader["batch_size"] == cfg.auto_scale_lr.base_batch_size
        assert loader["batch_size"] / micro_batches <= cfg.train_dataloader.batch_size


def test_the_default_run_is_the_run_at_the_whole_batch():
    mmscformer.train(toy_config("iter", RECIPE), work_dir="whole")
    assert mmscformer.train(recipe_config()).accumulate == 4
    assert_same_run(("run", "whole"), "iter_12.pth")


@pytest.mark.filterwarnings("ignore:Detected call of `scheduler.step")
@pytest.mark.parametrize(
    ("in_config", "flags", "total"),
    [
        ({"train_dataloader.batch_size": 6}, {}, 6),
        ({"auto_scale_lr.enable": True}, {}, 1),
        ({"optim_wrapper.accumulative_counts": 2}, {}, 1),
        ({}, dict(auto_scale_lr=True), 1),
        ({}, dict(accumulate=1), 1),
        ({}, dict(cfg_options={"train_dataloader.batch_size": 2}, accumulate="auto"), 4),
    ],
)
def test_the_users_own_batch_is_left_alone(in_config, flags, total):
    assert mmscformer.train(recipe_config(**in_config), **flags).total_batch == total


@pytest.mark.parametrize("size", [1, 3])
def test_a_batch_size_that_only_fits_the_device_keeps_the_total(size):
    options = {"train_dataloader.batch_size": size}
    assert (
        mmscformer.train(recipe_config(default_batch_size=2), cfg_options=options).total_batch == 4
    )


def test_a_run_from_before_these_defaults_resumes_with_its_own_batch():
    before = RECIPE | {"train_dataloader.batch_size": 1}
    mmscformer.train(toy_config("iter", before), work_dir="whole")
    with pytest.raises(TrainingStopped):
        mmscformer.train(toy_config("iter", before, [fault("sigterm", 4)]))
    assert mmscformer.train(recipe_config(), resume=True).total_batch == 1
    assert_same_run(("run", "whole"), "iter_12.pth")


@pytest.fixture
def frozen(shapes):
    """One step that leaves the backbone as it started."""
    options = {"train_cfg.max_iters": 1, "model.backbone.frozen_stages": 4}
    options |= {"model.backbone.init_cfg": STARTER, "auto_scale_lr.base_batch_size": 4}
    return config("examples/fpn_shapes", options, shapes)


def test_the_starter_is_announced_and_each_flag_replaces_it(dummy_starter, frozen, log):
    assert_same_tensors(mmscformer.train(frozen).model.backbone.state_dict(), dummy_starter)
    assert "6 images, 1 steps" in log()
    assert re.search(r"starter weights.*ImageNet.*train scformer_xxs_300e_in1k", log())
    own = mmscformer.SCFormer("xxs")
    save_backbone(own, Path("own.pth"))
    runner = mmscformer.train(frozen, pretrained="own.pth", work_dir="own")
    assert_same_tensors(runner.model.backbone.state_dict(), own.state_dict())
    frozen.dump("frozen.py")
    assert main(["train", "frozen.py", "--no-pretrained", "--work-dir", "random"]) == 0
    assert '"initial_weights": null' in Path("random/run.json").read_text()


def test_resuming_a_run_from_the_starter_does_not_swallow_other_weights(dummy_starter, frozen):
    mmscformer.train(frozen)
    with pytest.raises(CheckpointError, match=r"would ignore imagenet\.pth"):
        mmscformer.train(frozen, pretrained="imagenet.pth", resume=True)


def test_a_whole_models_init_cfg_needs_no_starter(shapes):
    options = {"train_cfg.max_iters": 1}
    whole = mmscformer.train(tiny_config("seg", shapes, options)).checkpoint_hook.last_ckpt
    options["model.backbone.init_cfg"] = STARTER  # The tiny backbone has none.
    cfg = tiny_config("seg", shapes, options)
    cfg.model.init_cfg = dict(type="Pretrained", checkpoint=whole)
    record = mmscformer.train(cfg, work_dir="again").run_record
    assert "whole model" in record["initial_weights"]["source"]


def test_iformer_needs_one_of_the_two_flags_and_says_so_before_reading_data():
    for kind in ("images", "annotations"):
        for split in ("training", "validation"):
            Path("empty", kind, split).mkdir(parents=True)
    with pytest.raises(CheckpointError, match=r"--pretrained FILE.*--no-pretrained"):
        mmscformer.train(config("fpn_iformer_s_40k_ade20k"), data_root="empty")


def test_the_time_estimate_leaves_out_the_first_step(monkeypatch, log):
    def clock():  # An hour for the first step, then 20 seconds each.
        done = MessageHub.get_current_instance().get_info("iter")
        return 0 if done is None else 3600 + 20 * done

    monkeypatch.setattr(logs, "time", SimpleNamespace(monotonic=clock))
    mmscformer.train(toy_config())
    (estimate,) = re.findall(r"At .*", log())
    assert re.findall(r"[\d.]+ \w+", estimate) == ["20 s", "9 steps", "3.0 minutes"]


@pytest.mark.parametrize(("device", "warns"), [(None, True), ("cuda:1", False)])
def test_idle_gpus_are_named_with_the_flag(monkeypatch, log, device, warns):
    runner = mmscformer.train(toy_config(), device="cpu")
    monkeypatch.setattr(logs, "device_type", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A100")
    runner.run_device = device
    logs.log_summary(runner, is_resumed=False)
    assert "1 x A100" in log()
    assert bool(re.search("7 of the 8 .*--gpus all", log())) == warns


@pytest.mark.parametrize("name", ["fpn_scformer_s_40k_ade20k.py", "examples/fpn_shapes"])
def test_a_config_inherits_a_bundled_one_by_name(name):
    Path("by_name.py").write_text(f"_base_ = ['mmscformer::{name}']")
    Path("by_path.py").write_text(f"_base_ = ['{REPO}/configs/{name.removesuffix('.py')}.py']")
    by_name, by_path = (Config.fromfile(f"by_{way}.py").to_dict() for way in ("name", "path"))
    assert by_name == by_path


def test_a_mistyped_base_gets_the_nearest(capsys):
    Path("mine.py").write_text("_base_ = ['mmscformer::fpn_scformer_s_40k_ade.py']")
    assert main(["train", "mine.py"]) == 1
    assert "mmscformer::fpn_scformer_s_40k_ade20k.py" in capsys.readouterr().err
