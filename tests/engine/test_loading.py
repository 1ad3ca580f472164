import pytest
import torch

import mmscformer
from mmscformer.errors import CheckpointError

from ..helpers import assert_same_tensors, saved
from .toy import ToyModel, toy_config

ZERO_LR = {"optim_wrapper.optimizer.lr": 0.0}


def test_test_scores_the_ema_weights_with_or_without_the_ema_hook():
    runner = mmscformer.train(toy_config())
    validated = runner.train_loop.metrics["logit"]
    for options in ({}, {"custom_hooks": []}, {"resume": True}):
        assert mmscformer.test(toy_config("iter", options), "run/iter_12.pth")["logit"] == validated
    torch.save(runner.model.state_dict(), "raw.pth")
    assert mmscformer.test(toy_config(), "raw.pth")["logit"] != validated


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("head.bias"), "1 missing from the file: head.bias"),
        (lambda state: state.update(extra=torch.ones(1)), "1 not in the model: extra"),
        (lambda state: state.update({"head.bias": torch.ones(5)}), r"file \(5,\), model \(2,\)"),
        (lambda state: state["head.bias"].fill_(float("inf")), "infinite values in head.bias"),
    ],
)
def test_test_refuses_any_misfit(change, message):
    state = ToyModel().state_dict()
    change(state)
    torch.save(state, "w.pth")
    with pytest.raises(CheckpointError, match=message):
        mmscformer.test(toy_config(), "w.pth")


def test_load_from_may_replace_the_head_but_not_the_backbone(log):
    source = ToyModel(outputs=5).state_dict()
    torch.save(source, "w.pth")
    options = ZERO_LR | {"load_from": "w.pth"}
    model = mmscformer.train(toy_config("iter", options)).model
    assert torch.equal(model.backbone[0].weight, source["backbone.0.weight"])
    assert "start new" in log()
    assert "head.weight (file (5, 6), model (2, 6))" in log()
    with pytest.raises(CheckpointError, match=r"not in the model: backbone\.1\.weight"):
        mmscformer.train(toy_config("iter", options | {"model.norm": False}), work_dir="other")


def test_any_modules_pretrained_init_reads_stock_files_and_must_load_something():
    from mmengine.model import PretrainedInit
    from mmengine.registry import WEIGHT_INITIALIZERS
    from mmengine.runner import Runner

    Runner.from_cfg(toy_config("iter", {"work_dir": "stock", "custom_hooks": []})).train()
    options = ZERO_LR | {"model.init_cfg": dict(type="Pretrained", checkpoint="stock/iter_3.pth")}
    head = mmscformer.train(toy_config("iter", options)).model.head
    assert torch.equal(
        head.weight, torch.load("stock/iter_3.pth", weights_only=False)["state_dict"]["head.weight"]
    )
    options["model.init_cfg.prefix"] = "backbone"
    with pytest.raises(CheckpointError, match=r"Nothing in stock/iter_3\.pth fits"):
        mmscformer.train(toy_config("iter", options), work_dir="other")
    assert WEIGHT_INITIALIZERS.get("Pretrained") is PretrainedInit


def test_mmengines_own_loader_opens_our_checkpoints():
    from mmengine.runner import load_checkpoint

    scheduler = dict(type="OneCycleLR", eta_max=0.1, total_steps=13, by_epoch=False)
    mmscformer.train(toy_config("epoch", {"param_scheduler": [scheduler]}))
    model = ToyModel()
    load_checkpoint(model, "run/epoch_4.pth", strict=True)
    assert_same_tensors(model.state_dict(), saved("run/epoch_4.pth")["state_dict"])
