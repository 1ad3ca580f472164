import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

import mmscformer
from mmscformer.errors import ConfigError

from ..helpers import (
    TINY_ARCH,
    assert_same_tensors,
    randomise,
    relative_error,
    tiny_backbone,
    tiny_config,
)

both_families = pytest.mark.parametrize("family", ["SCFormer", "IFormer"])


@torch.no_grad()
def assert_same_outputs(model, fused, *shape):
    x = torch.randn(shape)
    outputs = fused(x)
    assert relative_error(outputs, model.eval()(x)) < 1e-4
    assert all(output.is_contiguous() for output in outputs)


@pytest.mark.parametrize("arch", ["xxs", "m", "ml", "l"])
def test_the_variants_compute_the_same(arch):
    model = randomise(mmscformer.SCFormer(arch))
    assert_same_outputs(model, mmscformer.fuse(model), 1, 3, 131, 97)


@both_families
@pytest.mark.parametrize("seed", range(8))
def test_any_size_and_norm(family, seed):
    rng = random.Random(seed)
    norms = [
        None,
        dict(type="GN", num_groups=2),
        dict(type="SyncBN"),
        dict(type="BN", affine=False),
    ]
    channels = rng.randint(1, 4)
    model = tiny_backbone(family, norm_cfg=norms[seed % 4], in_channels=channels)
    before = copy.deepcopy(model.state_dict())
    fused = mmscformer.fuse(model)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert_same_tensors(model.state_dict(), before)
    for _ in range(3):
        assert_same_outputs(
            model, fused, rng.randint(1, 5), channels, rng.randint(1, 150), rng.randint(1, 150)
        )


def test_the_ablation_mixers():
    mixers = [["conv7", "sca"], ["sca"], ["conv7"], ["ilr", "ilr"]]
    model = tiny_backbone("SCFormer", arch={**TINY_ARCH, "mixers": mixers})
    assert_same_outputs(model, mmscformer.fuse(model), 2, 3, 50, 70)
    model = tiny_backbone("IFormer", arch=dict(base="s", kernel_size=5), out_indices=0)
    assert_same_outputs(model, mmscformer.fuse(model), 1, 3, 50, 70)


@both_families
def test_a_fused_copy_can_be_pickled_converted_and_differentiated(family):
    model = tiny_backbone(family).eval()
    fused = mmscformer.fuse(model)
    assert_same_outputs(model, fused, 1, 3, 40, 40)
    assert_same_outputs(model, pickle.loads(pickle.dumps(fused)), 1, 3, 40, 40)
    assert_same_outputs(model, mmscformer.fuse(fused), 1, 3, 40, 40)
    x = torch.randn(1, 3, 40, 40, requires_grad=True)
    gradients = [torch.autograd.grad(net(x)[2].square().sum(), x) for net in (fused, model)]
    assert relative_error(*gradients) < 1e-3
    with pytest.raises(ConfigError, match="Load first"):
        fused.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert relative_error(fused.bfloat16()(x.bfloat16()), model(x)) < 0.1
    with pytest.raises(ConfigError, match="Train the original"):
        fused.train()


def test_a_model_without_our_backbones_is_refused():
    with pytest.raises(ConfigError, match="no SCFormer or IFormer"):
        mmscformer.fuse(nn.Conv2d(1, 1, 1))


def test_test_and_predict_fuse_by_default(shapes, monkeypatch):
    cfg = tiny_config("seg", shapes, {"train_cfg.max_iters": 2})
    checkpoint = mmscformer.train(cfg).checkpoint_hook.last_ckpt
    forward = mmscformer.SCFormer.forward
    calls = []

    def record_fused_calls(backbone, x):
        if not any(isinstance(module, _BatchNorm) for module in backbone.stem.modules()):
            calls.append(1)
        return forward(backbone, x)

    monkeypatch.setattr(mmscformer.SCFormer, "forward", record_fused_calls)
    image = next((shapes / "images/val").iterdir())
    metrics = mmscformer.test(cfg, checkpoint, fuse=False)
    labels = mmscformer.Predictor(cfg, checkpoint, fuse=False)(image).labels
    assert not calls
    assert mmscformer.test(cfg, checkpoint) == pytest.approx(metrics, abs=0.05)
    assert calls
    calls.clear()
    assert (mmscformer.Predictor(cfg, checkpoint)(image).labels == labels).mean() > 0.999
    assert calls
