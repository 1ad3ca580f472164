import copy
import math
import random

import pytest
import torch
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from mmscformer import IFormer, SCFormer
from mmscformer.backbones.scformer import DropPath, SpatialCoordinationAttention
from mmscformer.errors import CheckpointError, ConfigError

from ..helpers import (
    TINY_ARCH,
    TINY_IFORMER,
    VARIANTS,
    assert_same_tensors,
    randomise,
    tiny_backbone,
)

TINY = {SCFormer: TINY_ARCH, IFormer: TINY_IFORMER}
both_families = pytest.mark.parametrize("family", TINY)
# iFormer's B and L differ from S in size only, and take many seconds to build.
every_variant = pytest.mark.parametrize(
    ("family", "arch"), [*((SCFormer, arch) for arch in VARIANTS), (IFormer, "s")]
)


def backward(model, x):
    outputs = model(x)
    sum((output.float() - 1).pow(3).mean() for output in outputs).backward()
    return outputs


def check_shapes(model, height, width):
    with torch.no_grad():
        outputs = model(torch.randn(1, model.in_channels, height, width))
    assert isinstance(outputs, tuple)
    assert [tuple(output.shape) for output in outputs] == [
        (1, channels, math.ceil(height / stride), math.ceil(width / stride))
        for channels, stride in zip(model.out_channels, model.out_strides, strict=True)
    ]
    assert all(output.isfinite().all() for output in outputs)
    assert all(output.is_contiguous() for output in outputs)


@every_variant
def test_any_size(family, arch):
    model = MODELS.build(dict(type=family.family, arch=arch.upper())).eval()
    assert model.out_strides == (4, 8, 16, 32)
    rng = random.Random(arch)
    drawn = [(rng.randint(1, 130), rng.randint(1, 130)) for _ in range(3)]
    for size in [(1, 1), (1000, 17), (17, 1000), *drawn]:
        check_shapes(model, *size)


@every_variant
def test_every_parameter_gets_a_gradient_with_and_without_recomputation(family, arch):
    plain = family(arch, drop_path_rate=0.1)
    recomputing = copy.deepcopy(plain)
    recomputing.with_cp = True
    x = torch.randn(3, 3, 65, 48)
    for model in (plain, recomputing):
        torch.manual_seed(1)
        backward(model, x)
    assert_same_tensors(recomputing.state_dict(), plain.state_dict())
    for (name, expected), actual in zip(
        plain.named_parameters(), recomputing.parameters(), strict=True
    ):
        assert expected.grad is not None, name
        torch.testing.assert_close(actual.grad, expected.grad)


@pytest.mark.parametrize("seed", range(20))
@both_families
def test_any_out_indices_build_only_what_is_used(family, seed):
    rng = random.Random(seed)
    indices = rng.sample(range(4), rng.randint(1, 4))
    options = dict(out_norm=rng.random() < 0.5, in_channels=rng.randint(1, 5))
    whole = randomise(family(TINY[family], **options))
    model = family(TINY[family], out_indices=indices, **options)
    assert not model.load_state_dict(whole.state_dict(), strict=False).missing_keys
    x = torch.randn(2, model.in_channels, rng.randint(1, 99), rng.randint(1, 99))
    for index, output in zip(indices, backward(model, x), strict=True):
        assert torch.equal(output, whole(x)[index])
    assert [name for name, p in model.named_parameters() if p.grad is None] == []
    check_shapes(model.eval(), rng.randint(1, 200), rng.randint(1, 200))


@both_families
@pytest.mark.parametrize("read", range(4))
@pytest.mark.parametrize("options", [{}, dict(out_norm=False), dict(frozen_stages=2)])
def test_unused_outputs_leave_no_parameter_without_a_gradient(family, read, options):
    model = randomise(family(TINY[family], norm_eval=True, **options))
    x = torch.randn(2, 3, 40, 40)
    trainable = {key: param for key, param in model.named_parameters() if param.requires_grad}
    model(x)[read].pow(2).sum().backward()
    assert [key for key, param in trainable.items() if param.grad is None] == []

    alone = family(TINY[family], out_indices=read, norm_eval=True, **options)
    alone.load_state_dict(model.state_dict(), strict=False)
    loss = alone(x)[0].pow(2).sum()
    if loss.requires_grad:
        loss.backward()
    expected = {key: param.grad for key, param in alone.named_parameters()}
    for key, param in trainable.items():
        torch.testing.assert_close(param.grad, expected.get(key, torch.zeros_like(param)))


def test_an_overflow_in_an_unused_output_stays_there():
    model = SCFormer(TINY_ARCH)
    model.out_norms["3"].bias.data.fill_(float("inf"))
    assert model(torch.randn(2, 3, 40, 40))[0].isfinite().all()


def test_negative_and_single_indices():
    assert SCFormer("xxs", out_indices=-1).out_channels == (192,)
    assert SCFormer("xxs", out_indices=[1, -2]).out_strides == (8, 16)


@every_variant
def test_frozen_stages_stay_fixed_and_the_rest_learns(family, arch):
    model = family(arch, frozen_stages=2, with_cp=True).eval().train()
    before = copy.deepcopy(model.state_dict())
    backward(model, torch.randn(2, 3, 40, 40))
    frozen = ("stem.", "stages.0.", "stages.1.", "out_norms.0.", "out_norms.1.")
    frozen += ("patch_embed.", "patch_embed2.", "pos_embed1", "pos_embed2", "blocks1.", "blocks2.")
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == name.startswith(frozen), name
    for name, buffer in model.named_buffers():
        if name.endswith("num_batches_tracked"):
            assert (buffer == before[name]) == name.startswith(frozen), name


@pytest.mark.parametrize(
    ("frozen_stages", "first_trained"),
    [(-1, "stem.0"), (0, "stages.0"), (1, "stages.1"), (3, "stages.3"), (4, "")],
)
def test_frozen_stages_count_as_in_resnet(frozen_stages, first_trained):
    model = SCFormer(TINY_ARCH, frozen_stages=frozen_stages)
    name = next((name for name, p in model.named_parameters() if p.requires_grad), "")
    assert ".".join(name.split(".")[:2]) == first_trained


@every_variant
def test_norm_eval_survives_train_and_reverted_syncbn(family, arch):
    model = family(arch, norm_eval=True, norm_cfg=dict(type="SyncBN", requires_grad=False))
    assert any(isinstance(module, nn.SyncBatchNorm) for module in model.modules())
    model = revert_sync_batchnorm(model).train()
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    assert model.training
    assert norms
    assert not any(norm.training or norm.weight.requires_grad for norm in norms)


@every_variant
def test_group_norm_fits_every_width(family, arch):
    model = family(arch, norm_cfg=dict(type="GN", num_groups=32))
    assert not list(model.buffers())
    norms = [module for module in model.modules() if isinstance(module, nn.GroupNorm)]
    assert {norm.num_groups == math.gcd(32, norm.num_channels) for norm in norms} == {True}
    check_shapes(model, 1, 1)


@pytest.mark.parametrize(("family", "arch"), [(SCFormer, "xxs"), (IFormer, "s")])
def test_recomputation_stores_less(family, arch):
    def stored_bytes(with_cp):
        sizes = []
        model = family(arch, with_cp=with_cp, frozen_stages=1)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), bool):
            model(torch.randn(2, 3, 128, 128))
        return sum(sizes)

    assert stored_bytes(True) < 0.3 * stored_bytes(False)


def test_drop_path_rises_over_all_blocks_and_keeps_the_mean():
    model = SCFormer("xxs", drop_path_rate=0.9, out_indices=(1,))  # 4 of the 10 blocks
    rates = [module.rate for module in model.modules() if isinstance(module, DropPath)]
    assert rates == pytest.approx([0, 0.1, 0.2, 0.3])
    dropped = DropPath(0.75)(torch.ones(4000, 2, 1, 1))
    assert set(dropped.sum(1).flatten().tolist()) == {0, 8}
    assert dropped.mean() == pytest.approx(1, abs=0.1)
    assert DropPath(0.75).eval()(torch.ones(9, 1, 1, 1)).sum() == 9


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_finite_under_autocast_at_detection_size(dtype):
    if dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("this PyTorch has no float16 autocast on the CPU")
    model = SCFormer({**TINY_ARCH, "channels": (4, 4, 8, 8)})
    with torch.autocast("cpu", dtype):
        outputs = model(torch.randn(1, 3, 800, 1333) * 3)
    sum(output.float().square().mean() for output in outputs).backward()
    assert all(output.dtype == dtype for output in outputs)
    assert all(output.isfinite().all() for output in outputs)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_attention_sums_in_float32_under_autocast():
    mixer = SpatialCoordinationAttention(8, 2, [(1, 1)], nn.BatchNorm2d)
    # Over 4,096 tokens, this gives a norm of 192,000, which overflows float16.
    nn.init.constant_(mixer.qk.bias, 3000)
    nn.init.constant_(mixer.qk.bias[::3], -3000)
    x = torch.randn(1, 8, 64, 64)
    with torch.autocast("cpu", torch.float16 if torch.__version__ >= "2.2" else torch.bfloat16):
        attention = mixer.attention(x)
    assert attention.dtype == torch.float32
    torch.testing.assert_close(attention, mixer.attention(x), atol=1e-4, rtol=0)


@every_variant
def test_fresh_weights_give_usable_features(family, arch):
    for output in family(arch).eval()(torch.randn(1, 3, 64, 64)):
        assert 1e-3 < output.std() < 100


@both_families
def test_init_weights_keeps_loaded_weights(family):
    trained = randomise(family(TINY[family])).state_dict()
    model = family(TINY[family], init_cfg=dict(type="Constant", layer="Conv2d", val=7))
    untouched = copy.deepcopy(model)
    model.load_state_dict(trained)
    model.init_weights()
    assert_same_tensors(model.state_dict(), trained)
    untouched.init_weights()
    assert (untouched.get_parameter(family.first_conv_key) == 7).all()


@pytest.mark.parametrize("options", [dict(norm_eval=True), dict(frozen_stages=0)])
@both_families
def test_freezing_random_weights_warns(family, log, options):
    torch.save(randomise(family(TINY[family])).state_dict(), "w.pth")
    init_cfg = dict(type="Pretrained", checkpoint="w.pth")
    family(TINY[family], init_cfg=init_cfg, **options).init_weights()
    assert "WARNING" not in log()
    family(TINY[family], **options).init_weights()
    assert "over random weights" in log()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(arch="xl"), "xxs, xs, s, m, ml, l"),
        (dict(arch={**TINY_ARCH, "depth": 1}), "unknown key 'depth'"),
        (dict(arch=dict(channels=(8,) * 4)), "no 'depths'"),
        (dict(arch={**TINY_ARCH, "depths": (1, 1, 1)}), "four positive integers"),
        (dict(arch={**TINY_ARCH, "num_heads": (1, 1, 5, 1)}), "stage 2 has 16 channels"),
        (dict(arch={**TINY_ARCH, "pool_sizes": (2, 2, 2, 2)}), "pool_sizes"),
        (dict(arch={**TINY_ARCH, "mixers": [["sca"]] * 4}), r"of the lengths \(2, 1, 1, 2\)"),
        (dict(arch=dict(base="xl")), "no arch 'xl'"),
        (dict(out_indices=()), "out_indices"),
        (dict(out_indices=(4,)), "out_indices"),
        (dict(out_indices=(3, -1)), "each once"),
        (dict(in_channels=0), "in_channels"),
        (dict(drop_path_rate=1), "drop_path_rate"),
        (dict(frozen_stages=5), "frozen_stages"),
        (dict(with_cp="no"), "with_cp"),
        (dict(norm_cfg=dict(type="LN")), "'BN', 'SyncBN' or 'GN'"),
        (dict(norm_cfg=dict(type="BN", num_groups=2)), "num_groups"),
        (dict(init_cfg="w.pth"), "init_cfg must be like"),
        (dict(init_cfg=dict(type="Pretrained", path="w.pth")), "checkpoint=FILE"),
        (dict(pretrained="open-mmlab://resnet50_v1c"), "pretrained=None"),
        (dict(pretrained=True, init_cfg=dict(type="Pretrained", checkpoint="w.pth")), "init_cfg"),
        (dict(norm_layer=nn.BatchNorm2d, norm_cfg=dict(type="GN")), "norm_layer"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ConfigError, match=message):
        SCFormer(**{"arch": TINY_ARCH, **options})


def test_unknown_arguments_raise():
    with pytest.raises(TypeError, match="depth"):
        SCFormer("xxs", depth=50)


def test_pretrained_loads_the_starter_weights_at_once(dummy_starter):
    model = SCFormer("xxs", pretrained=True)
    model.init_weights()
    assert_same_tensors(model.state_dict(), dummy_starter)
    assert model.initial_weights["source"] == "starter"
    assert not SCFormer("xxs", pretrained=False).has_loaded_weights
    with pytest.raises(CheckpointError, match="iformer_s"):
        IFormer("s", pretrained=True)


@pytest.mark.parametrize("in_channels", [1, 3])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@both_families
def test_gradients_match_double_precision_in_either_layout(family, in_channels, layout):
    model = family(TINY[family], in_channels=in_channels)
    model.memory_format = layout
    exact = copy.deepcopy(model).double()
    x = torch.randn(2, in_channels, 96, 64)
    backward(model, x)
    backward(exact, x.double())
    actual, expected = (
        torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, exact)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize(
    ("device", "dtype", "is_nchw"),
    [("cuda", torch.float32, True), ("cuda", torch.float16, False), ("cpu", torch.float32, False)],
)
def test_float32_on_cuda_computes_in_nchw(device, dtype, is_nchw):
    """Fake tensors have a device and strides, so this needs no GPU."""
    backbone, inputs = tiny_backbone("SCFormer"), []

    def stop(stem, arguments):
        inputs.extend(arguments)
        raise InterruptedError

    backbone.stem.register_forward_pre_hook(stop)
    with torch._subclasses.FakeTensorMode(), pytest.raises(InterruptedError):
        strides = (3 * 64 * 64, 1, 3 * 64, 3)
        backbone(torch.empty_strided((2, 3, 64, 64), strides, device=device, dtype=dtype))
    assert inputs[0].is_contiguous() == is_nchw
