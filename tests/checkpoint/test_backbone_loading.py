import pytest
import torch
from safetensors.torch import save_file

from mmscformer import SCFormer
from mmscformer.errors import CheckpointError

from ..helpers import TINY_ARCH, assert_same_tensors, randomise


def loaded(source, arch=TINY_ARCH, prefix=None, **options):
    model = SCFormer(
        arch, init_cfg=dict(type="Pretrained", checkpoint=source, prefix=prefix), **options
    )
    model.init_weights()
    return model


def strip_prefix(prefix, state):
    return {prefix + key: value.clone() for key, value in state.items()}


@pytest.fixture
def state():
    return randomise(SCFormer(TINY_ARCH)).state_dict()


@pytest.mark.parametrize(
    "prefix", ["", "module.", "backbone.", "module.backbone.", "_orig_mod.backbone."]
)
@pytest.mark.parametrize("container", [None, "state_dict", "model", "safetensors", "before_zip"])
def test_the_backbone_is_found(state, log, prefix, container):
    contents = {**strip_prefix(prefix, state), "head.fc.weight": torch.ones(2)}
    if container == "safetensors":
        save_file(contents, "w.bin")
    elif container == "before_zip":
        torch.save(contents, "w.bin", _use_new_zipfile_serialization=False)
    else:
        torch.save({container: contents, "epoch": 3} if container else contents, "w.bin")
    assert_same_tensors(loaded("w.bin").state_dict(), state)
    assert f"Loaded {len(state)} of the backbone's {len(state)} tensors" in log()


@pytest.mark.parametrize(
    ("ema", "raw"),
    [("state_dict", "ema_state_dict"), ("state_dict_ema", "state_dict"), ("model_ema", "model")],
)
def test_ema_weights_are_preferred(state, ema, raw):
    torch.save({raw: SCFormer(TINY_ARCH).state_dict(), ema: state}, "w.pth")
    assert_same_tensors(loaded("w.pth").state_dict(), state)


def test_only_output_norms_may_be_new(log):
    classifier = randomise(SCFormer(TINY_ARCH, out_indices=3, out_norm=False)).state_dict()
    torch.save(strip_prefix("backbone.", classifier), "w.pth")
    model = loaded("w.pth", out_indices=(0, 1))
    assert torch.equal(model.stem[0].conv.weight, classifier["stem.0.conv.weight"])
    assert "Output norms start new: out_norms.0, out_norms.1" in log()
    del classifier["stages.1.blocks.0.norm1.running_var"]
    torch.save(classifier, "w.pth")
    with pytest.raises(CheckpointError, match=r"1 missing from the file: stages\.1"):
        loaded("w.pth")


def test_another_variant_is_named():
    torch.save(SCFormer("xs").state_dict(), "w.pth")
    with pytest.raises(
        CheckpointError, match=r"holds SCFormer-XS \(arch='xs'\).*this SCFormer-XXS"
    ):
        loaded("w.pth", "xxs")


@pytest.mark.parametrize(
    "options",
    [
        dict(arch={**TINY_ARCH, "depths": (2, 1, 1, 1)}),
        dict(arch={**TINY_ARCH, "depthwise_ffn_stages": 0}),
        dict(arch={**TINY_ARCH, "num_heads": (2, 1, 2, 2)}),
        dict(arch={**TINY_ARCH, "pool_sizes": [[(1, 1)] * 3] * 4}),
        dict(norm_cfg=dict(type="GN")),
    ],
)
def test_a_backbone_that_computes_something_else_is_refused(state, options):
    torch.save({"state_dict": state, "meta": {"arch": SCFormer(TINY_ARCH).arch_record}}, "w.pth")
    with pytest.raises(CheckpointError, match=r"does not fit|pool_sizes"):
        loaded("w.pth", **options)


@pytest.mark.parametrize("in_channels", [1, 2, 4, 7])
def test_the_first_conv_adapts_and_sees_grey_as_before(state, in_channels):
    torch.save(state, "w.pth")
    grey = torch.randn(1, 1, 20, 20)
    adapted = loaded("w.pth", in_channels=in_channels).eval()(grey.expand(1, in_channels, 20, 20))
    torch.testing.assert_close(adapted, loaded("w.pth").eval()(grey.expand(1, 3, 20, 20)))
    torch.save(SCFormer(TINY_ARCH, in_channels=in_channels).state_dict(), "w.pth")
    with pytest.raises(CheckpointError, match=r"another shape: stem\.0\.conv\.weight"):
        loaded("w.pth")


def test_two_backbones_need_a_prefix(state):
    torch.save(
        strip_prefix("student.", state)
        | strip_prefix("teacher.", SCFormer(TINY_ARCH).state_dict()),
        "w.pth",
    )
    with pytest.raises(CheckpointError, match=r"'student\.' and 'teacher\.'"):
        loaded("w.pth")
    assert_same_tensors(loaded("w.pth", prefix="student").state_dict(), state)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"conv1.weight": torch.ones(1)}, "holds no SCFormer.*conv1.weight"),
        ({"epoch": 3}, "holds no weights"),
        ([torch.ones(1)], "holds a list"),
        ({"meta": {"format_version": 3}}, "Upgrade mmscformer"),
    ],
)
def test_foreign_contents_are_named(contents, message):
    torch.save(contents, "w.pth")
    with pytest.raises(CheckpointError, match=message):
        loaded("w.pth")


def test_diverged_weights_are_refused(state):
    state["stem.1.conv.weight"][0] = float("nan")
    torch.save(state, "w.pth")
    with pytest.raises(CheckpointError, match="diverged"):
        loaded("w.pth")


def test_new_output_norms_that_cannot_learn_statistics_get_a_warning(log):
    torch.save(SCFormer(TINY_ARCH, out_norm=False).state_dict(), "w.pth")
    loaded("w.pth")
    assert "WARNING" not in log()
    loaded("w.pth", frozen_stages=2)
    assert "WARNING The output norms of stages 0, 1 have no statistics" in log()
