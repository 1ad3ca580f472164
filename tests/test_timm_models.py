import pytest
import timm
import timm.optim
import torch
from timm.models._hub import save_for_hf
from torchvision.ops import FrozenBatchNorm2d

import mmscformer
import mmscformer.timm_models
from mmscformer.errors import CheckpointError
from mmscformer.inference.load_model import load_trained

from . import torchscript
from .helpers import REPO, VARIANTS, assert_same_tensors, config, randomise, relative_error

both_families = pytest.mark.parametrize("name", ["scformer_xxs", "iformer_small"])


def test_every_variant_is_listed_and_timms_own_iformer_is_left_alone():
    assert len(timm.list_models(module="timm_models")) == 9
    assert timm.models.model_entrypoint("iformer_s").__module__.startswith("timm.")


@both_families
def test_the_interface(name):
    model = timm.create_model(name, num_classes=10, in_chans=1, drop_path_rate=0.1).eval()
    x, width = torch.randn(2, 1, 64, 40), model.num_features
    features = model.forward_features(x)
    assert features.shape == (2, width, 2, 2)
    assert model(x).shape == (2, 10)
    pre_logits = model.forward_head(features, pre_logits=True)
    torch.testing.assert_close(model.get_classifier()(pre_logits), model(x))
    last, (second,) = model.forward_intermediates(x, [1])
    assert torch.equal(last, features)
    assert second.shape[2:] == (8, 5)
    model.reset_classifier(0)
    torch.testing.assert_close(model(x), pre_logits)
    model.reset_classifier(0, "")
    assert model(x).shape == features.shape
    model.set_grad_checkpointing()
    assert model.backbone.with_cp
    assert model.no_weight_decay()
    assert timm.data.resolve_model_data_config(model)["crop_pct"] == 0.9


@both_families
def test_features_only_builds_only_what_it_uses(name):
    model = timm.create_model(name, features_only=True, out_indices=(0, 2))
    model.set_grad_checkpointing()
    outputs = model(torch.randn(2, 3, 64, 96))
    assert all(output.is_contiguous() for output in outputs)
    assert model.feature_info.reduction() == [4, 16]
    assert [output.shape[1] for output in outputs] == model.feature_info.channels()
    assert [output.shape[3] for output in outputs] == [24, 6]
    sum(output.sum() for output in outputs).backward()
    assert [key for key, value in model.named_parameters() if value.grad is None] == []


@both_families
def test_weights_move_both_ways(name):
    model = randomise(timm.create_model(name, num_classes=7)).eval()
    torch.save(model.state_dict(), "from_timm.pth")
    cfg = config(f"{name.removesuffix('mall')}_300e_in1k", {"model.head.num_classes": 7})
    theirs = load_trained(cfg, "from_timm.pth").model
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(theirs(x), model(x))

    torch.save({"meta": {}, "state_dict": theirs.state_dict()}, "from_openmmlab.pth")
    overlay = dict(pretrained=True, pretrained_cfg_overlay=dict(file="from_openmmlab.pth"))
    for options in (overlay, dict(checkpoint_path="from_openmmlab.pth")):
        back = timm.create_model(name, num_classes=7, **options)
        assert_same_tensors(back.state_dict(), model.state_dict())


def test_a_dense_models_backbone_loads_and_missing_weights_are_reported(log):
    backbone = randomise(mmscformer.SCFormer("xxs", out_norm=False)).eval()
    torch.save({f"backbone.{key}": value for key, value in backbone.state_dict().items()}, "w.pth")
    overlay = dict(pretrained=True, pretrained_cfg_overlay=dict(file="w.pth"))
    features = timm.create_model("scformer_xxs", features_only=True, **overlay)
    x = torch.randn(1, 3, 40, 40)
    torch.testing.assert_close(tuple(features.eval()(x)), backbone(x))
    timm.create_model("scformer_xxs", **overlay)
    assert "start new" in log()
    assert "head.fc.weight" in log()
    with pytest.raises(CheckpointError, match="holds SCFormer-XXS"):
        timm.create_model("scformer_xs", **overlay)
    with pytest.raises(CheckpointError, match="no starter weights for iformer_s"):
        timm.create_model("iformer_small", pretrained=True)


@both_families
@pytest.mark.parametrize("last", [1, 3])
def test_a_pruned_model_takes_a_new_classifier(name, last):
    model = timm.create_model(name).double()
    model.prune_intermediate_layers([last])
    model.reset_classifier(5, "avg")
    assert model(torch.randn(2, 3, 64, 64).double()).shape == (2, 5)


def test_timms_layer_decay_follows_the_blocks():
    model = timm.create_model("scformer_xxs")
    groups = timm.optim.param_groups_layer_decay(model, layer_decay=0.5)
    scale = {param: group["lr_scale"] for group in groups for param in group["params"]}
    assert scale[model.head.fc.weight] == 1
    assert scale[model.backbone.stages[3].blocks[1].ffn.reduce.weight] == 0.5
    assert scale[model.backbone.stem[0].conv.weight] == 0.5**11  # XXS has ten blocks.


def test_timms_factory_arguments():
    options = dict(features_only=True, out_indices=(1, 3), device="cpu", dtype=torch.float64)
    as_dict = timm.create_model("scformer_xxs", feature_cls="dict", **options).eval()
    maps = as_dict(torch.zeros(1, 3, 64, 64, dtype=torch.float64))
    assert {name: x.shape[-1] for name, x in maps.items()} == {"1": 8, "3": 2}
    assert maps["3"].dtype == torch.float64
    assert next(timm.create_model("iformer_small", device="meta").parameters()).is_meta


def test_the_starter_weights_are_listed():
    assert set(timm.list_models("scformer*", pretrained=True)) == {
        f"scformer_{a}" for a in VARIANTS
    }
    assert not timm.models.is_model_pretrained("iformer_small")


@pytest.mark.parametrize("kind", ["list", "getter", "dict", "hook", "fx"])
def test_every_feature_class_has_the_weights(kind, log):
    options = dict(features_only=True, feature_cls=kind, out_indices=(0, 2), pretrained=True)
    x = torch.randn(1, 3, 45, 70)
    outputs = timm.create_model("scformer_xxs", **options).eval()(x)
    backbone = mmscformer.SCFormer("xxs", out_indices=(0, 2), out_norm=False, pretrained=True)
    torch.testing.assert_close(
        list(outputs.values()) if kind == "dict" else outputs, backbone.eval()(x)
    )
    assert "start new" not in log()


@pytest.mark.filterwarnings("ignore:The TorchScript type system")
@pytest.mark.parametrize("tool", [torchscript.script, torch.fx.symbolic_trace])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("scformer_xxs", {}),
        ("iformer_small", {}),
        ("scformer_xxs", dict(num_classes=0, global_pool="")),
        ("scformer_xxs", dict(features_only=True, out_indices=(0, 2))),
        ("scformer_xxs", dict(features_only=True, feature_cls="dict")),
    ],
)
def test_the_models_script_and_trace(name, options, tool):
    model, x = timm.create_model(name, **options).eval(), torch.randn(2, 3, 45, 70)
    torch.testing.assert_close(tool(model)(x), model(x))


@pytest.mark.parametrize(
    "norm_layer", [torch.nn.SyncBatchNorm, FrozenBatchNorm2d, "frozenbatchnorm2d"]
)
def test_another_batchnorm_takes_the_weights(norm_layer):
    options = dict(pretrained=True, features_only=True)
    model = timm.create_model("scformer_xxs", norm_layer=norm_layer, **options).eval()
    assert not any(type(module) is torch.nn.BatchNorm2d for module in model.modules())
    x = torch.randn(1, 3, 64, 64)
    assert relative_error(model(x), timm.create_model("scformer_xxs", **options).eval()(x)) < 1e-4


@pytest.mark.parametrize("features_only", [False, True])
def test_reparameterizing_folds_the_norms(features_only):
    model = randomise(timm.create_model("scformer_xxs", features_only=features_only)).eval()
    fused = timm.utils.reparameterize_model(model)
    # Only the norm before each of the five ILR mixers cannot be folded.
    assert sum(isinstance(module, torch.nn.BatchNorm2d) for module in fused.modules()) == 5
    x = torch.randn(2, 3, 64, 64)
    assert relative_error(fused(x), model(x)) < 1e-4


@pytest.mark.parametrize("safe_serialization", [False, True])
def test_a_folder_for_the_hub_loads_again(safe_serialization, tmp_path, monkeypatch):
    model = randomise(timm.create_model("scformer_xxs", num_classes=3))
    save_for_hf(model, tmp_path, safe_serialization=safe_serialization)
    assert str(REPO) not in (tmp_path / "config.json").read_text()
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert_same_tensors(loaded.state_dict(), model.state_dict())

    def download(repository, filename):
        return (tmp_path / filename).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    overlay = dict(pretrained=True, pretrained_cfg_overlay=dict(hf_hub_id="owner/repo"))
    loaded = timm.create_model("scformer_xxs", num_classes=3, **overlay)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
