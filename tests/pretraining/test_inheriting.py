import copy
import dataclasses
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

import mmscformer
from mmscformer import IFormer, SCFormer
from mmscformer.checkpoint.initial_weights import InitialWeights
from mmscformer.checkpoint.loading import load_backbone
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.errors import ConfigError
from mmscformer.pretraining import (
    ClassifierDistiller,
    UnlabelledCrops,
    least_squares,
    rescaling,
    teachers,
)
from mmscformer.pretraining.blending import mosaic
from mmscformer.pretraining.inheriting import can_inherit, inherit
from mmscformer.pretraining.initialising import load_source
from mmscformer.pretraining.rescaling import (
    FOR_DISTILLING,
    FOR_FINE_TUNING,
    enlarge_streams,
    rescale,
)
from mmscformer.pretraining.rounding import round_to_int8
from mmscformer.signals import TrainingStopped

from ..engine.faults import fault
from ..helpers import TINY_ARCH, assert_same_tensors, relative_error, saved

TEACHER = "test_convnext=convnext.pth"  # Widths of 16, 32, 48 and 64; depths of 1, 2, 4 and 2.
SECOND_TEACHER = "test_resnet=resnet.pth"
ARCH = dict(base="l", channels=(16, 28, 40, 48), depths=(1, 2, 6, 2), num_heads=(1, 2, 2, 2))


def save_teacher(name="test_convnext", **options):
    teacher = timm.create_model(name, num_classes=7, ls_init_value=0.5, **options)
    for module in teacher.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
            if getattr(module, "groups", 1) > 1:  # Trained kernels are strongest at their centres.
                module.weight.data[:, :, 2:5, 2:5] *= 6
    torch.save(teacher.state_dict(), "convnext.pth")
    return teacher.eval()


@pytest.fixture(autouse=True)
def convnext(_isolated, monkeypatch):
    monkeypatch.setattr(least_squares, "_LBFGS_ITERATIONS", 8)
    return save_teacher()


@pytest.fixture(scope="module")
def photos(shared_data):
    dataset = UnlabelledCrops([str(shared_data / "imagenet_200")], 96)
    return torch.stack([dataset[index]["inputs"] for index in range(120)])


def distiller(arch=ARCH, **options):
    return ClassifierDistiller(dict(type="SCFormer", arch=arch), TEACHER, **options)


def inherited(pixels, arch=ARCH):
    model = distiller(arch)
    importance = model.teacher.importance(pixels)
    inherit(model.backbone, model.teacher, importance, pixels, model.normalise)
    model.calibrate(pixels, importance)
    return model


@torch.no_grad()
def explained_share(model, pixels):
    """Score a linear fit of the teacher's third feature map, on the last 20 images."""
    features = least_squares.as_rows(model.backbone.eval()(model.normalise(pixels))[2])
    targets = least_squares.as_rows(model.teacher(pixels)[0][2])
    split = len(features) - 20 * 6 * 6
    ridge = Ridge().fit(features[:split], targets[:split])
    return r2_score(targets[split:], ridge.predict(features[split:]))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(channels=(40, 72, 104, 136), depths=(3, 6, 6, 2), depthwise_ffn_stages=2),
        dict(mixers=(("conv7",), ("sca", "sca"), ("ilr", "sca") * 3, ("conv7", "sca"))),
    ],
)
def test_the_student_computes_the_teachers_features_on_unseen_photos(photos, changes):
    pixels, arch = photos / 255, ARCH | changes
    untrained = explained_share(distiller(arch), pixels)
    assert explained_share(inherited(pixels[:100], arch), pixels) > untrained + 0.15


def test_a_teacher_with_conv_mlps_and_no_layer_scale_is_inherited_too(photos, monkeypatch):
    teacher = save_teacher(conv_mlp=True)
    for stage in teacher.stages:
        for block in stage.blocks:
            block.gamma = None
    target = "mmscformer.pretraining.classifier_distiller.load_timm_model"
    monkeypatch.setattr(target, lambda _: teacher.requires_grad_(False))
    pixels = photos / 255
    untrained = explained_share(distiller(), pixels)
    assert explained_share(inherited(pixels[:100]), pixels) > untrained + 0.15


@torch.no_grad()
def test_training_starts_from_the_inherited_function(photos):
    model = inherited(photos / 255)
    images = model.normalise(photos / 255)
    frozen = model.backbone(images)[-1]
    moved = model.backbone.train()(images)[-1] - frozen
    assert moved.norm() < 0.01 * frozen.norm()


def test_rescaling_keeps_the_function_and_softens_a_step_of_adamw(photos):
    model = inherited(photos[:40] / 255)
    images = model.normalise(photos[40:56] / 255)
    expected = model.backbone(images)
    changes = []
    for sizes in (FOR_DISTILLING, FOR_FINE_TUNING):
        backbone = copy.deepcopy(model.backbone)
        rescale(backbone, sizes)
        assert relative_error(backbone(images), expected) < 1e-4
        before = backbone.train()(images)
        before[-1].relu().mean().backward()
        torch.optim.AdamW(backbone.parameters(), 2e-4).step()
        changes.append(relative_error(backbone(images), before))
    assert changes[1] < changes[0] / 2


@torch.no_grad()
def test_larger_streams_nearly_keep_the_features_and_soften_a_step_on_the_sffns(photos):
    trained, images = load_source("l").eval(), (photos[:4] / 255 - 0.45) / 0.225
    enlarged = copy.deepcopy(trained)
    enlarge_streams(enlarged, FOR_DISTILLING.stream)
    assert relative_error(enlarged(images), trained(images)) < 0.1
    changes = []
    for backbone in (trained, enlarged):
        before = backbone(images)
        torch.manual_seed(0)
        for name, weight in backbone.named_parameters():
            if name.endswith("ffn.reduce.weight"):
                weight += 1e-3 * torch.randn_like(weight).sign()
        changes.append(relative_error(backbone(images), before))
    assert changes[1] < changes[0] / 2.5


@torch.no_grad()
def test_rescaling_leaves_no_variance_that_float16_cannot_hold(photos):
    backbone, images = load_source("l").eval(), (photos[:2] / 255 - 0.45) / 0.225
    enlarge_streams(backbone, FOR_FINE_TUNING.stream)
    expected = backbone(images)
    rescale(backbone, FOR_FINE_TUNING)
    assert relative_error(backbone(images), expected) < 1e-4
    assert all(buffer.half().isfinite().all() for buffer in backbone.buffers())


@torch.no_grad()
def test_rescaling_limits_the_variances_of_a_gate_and_of_a_stream_that_has_grown():
    backbone = load_source("s").eval()
    backbone.stages[2].blocks[1].mixer.gate.norm.running_var[0] = 1e6
    backbone.out_norms["3"].running_var[0] = 2e4
    enlarge_streams(backbone, 3 * FOR_FINE_TUNING.stream)
    rescale(backbone, FOR_FINE_TUNING)
    assert all(buffer.half().isfinite().all() for buffer in backbone.buffers())


@torch.no_grad()
def test_a_stream_that_has_outgrown_float16_is_shrunk_and_keeps_its_features(photos, monkeypatch):
    backbone, images = load_source("s").eval(), (photos[:2] / 255 - 0.45) / 0.225
    with monkeypatch.context() as unlimited:
        unlimited.setattr(rescaling, "_MAX_VARIANCE", float("inf"))
        enlarge_streams(backbone, 10 * FOR_FINE_TUNING.stream)
    assert not backbone.out_norms["0"].running_var.half().isfinite().all()
    expected = backbone(images)
    enlarge_streams(backbone, 10 * FOR_FINE_TUNING.stream)
    assert all(norm.running_var.half().isfinite().all() for norm in backbone.out_norms.values())
    assert relative_error(backbone(images), expected) < 0.01


@torch.no_grad()
def test_no_stream_is_shrunk_so_far_that_its_features_are_lost(photos):
    backbone, images = load_source("s").eval(), (photos[:2] / 255 - 0.45) / 0.225
    backbone.out_norms["0"].running_var[0] = 1e9
    expected = backbone(images)
    enlarge_streams(backbone, FOR_FINE_TUNING.stream)
    assert relative_error(backbone(images), expected) < 0.05


@torch.no_grad()
def test_correcting_the_offsets_halves_the_error_of_int8(photos):
    trained, images = load_source("l").eval(), (photos[:20] / 255 - 0.45) / 0.225
    for weight in trained.parameters():  # They were stored in int8, so move them off its grid.
        weight += 0.002 * weight.abs().max() * torch.randn_like(weight) * (weight.ndim == 4)
    expected = trained(images[16:])
    errors = []
    for corrects in (False, True):
        backbone = copy.deepcopy(trained)
        if corrects:
            round_to_int8(backbone, images[:16])
        save_backbone(backbone, Path("int8.pth"), int8=True)
        load_backbone(backbone, "int8.pth")
        errors.append(relative_error(backbone(images[16:]), expected))
    assert errors[1] < errors[0] / 2


def test_the_losses_against_a_direct_computation(photos, convnext):
    model = inherited(photos[:40] / 255)
    losses = model(photos[40:48])
    mean, std = (
        torch.tensor(convnext.pretrained_cfg[key])[:, None, None] for key in ("mean", "std")
    )
    features, maps = convnext.forward_intermediates((photos[40:48] / 255 - mean) / std)
    expected, actual = convnext.forward_head(features), model(photos[40:48], mode="tensor")
    divergence = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=logits) for logits in (expected, actual))
    )
    torch.testing.assert_close(losses["loss_divergence"], 0.1 * divergence.mean())
    correlations = [
        torch.corrcoef(torch.stack(pair) - model.mean_logits)[0, 1]
        for pair in zip(actual, expected, strict=True)
    ]
    torch.testing.assert_close(losses["loss_cosine"], 1 - torch.stack(correlations).mean())
    last = model.stage_losses[3]
    predicted = last.adapter(model.backbone(model.normalise(photos[40:48] / 255))[3].movedim(1, 3))
    targets = (maps[3].movedim(1, 3) - last.mean) @ last.projection
    torch.testing.assert_close(losses["loss_stride32"], 0.5 * F.mse_loss(predicted, targets))


@pytest.mark.parametrize(
    ("options", "weights"),
    [({}, {1: 1, 2: 1, 3: 1}), ({"second_weights": (2.5, 0, 0.5, 0)}, {0: 2.5, 2: 0.5})],
)
def test_the_loss_of_a_second_teacher_against_a_direct_computation(
    photos, resnet, options, weights
):
    model = distiller(second_teacher=SECOND_TEACHER, **options).train()
    pixels = photos[:4] / 255
    mean, std = (torch.tensor(resnet.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    theirs = resnet.forward_intermediates((pixels - mean) / std, intermediates_only=True)[-4:]
    ours = model.backbone(model.normalise(pixels))
    expected = 0
    for adapter, stage in zip(model.second_loss.adapters, weights, strict=True):
        standardised = F.batch_norm(theirs[stage], None, None, training=True)
        cosines = (F.normalize(adapter(ours[stage])) * F.normalize(standardised)).sum(1)
        expected += weights[stage] * (1 - cosines.mean())
    torch.testing.assert_close(model(photos[:4])["loss_second_teacher"], expected)


@pytest.mark.parametrize("weights", [2.5, (1, 1, 1), (0, 0, 0, 0), (1, -1, 1, 1)])
def test_a_second_teacher_needs_a_weight_for_each_stride(weights):
    with pytest.raises(ConfigError, match=r"each of the strides \[4, 8, 16, 32\]"):
        distiller(second_teacher=SECOND_TEACHER, second_weights=weights)


def test_importance_ignores_a_channel_that_no_later_layer_reads(photos):
    teacher = distiller().teacher
    block = teacher.model.stages[2].blocks[0]
    block.mlp.fc1.weight[:, 5] = 0
    lengths = teacher.importance(photos[:8] / 255)[block.norm].norm(dim=1)
    assert lengths[5] < 0.01 * lengths.median()


def test_a_mosaic_holds_four_crops_at_half_size():
    crops = torch.arange(4.0).view(4, 1, 1, 1).expand(4, 3, 4, 4)
    result = mosaic(crops, 0.25)
    assert result[0, 0].tolist() == [[0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3], [2, 2, 3, 3]]
    assert torch.equal(result[1:], crops[1:])


def test_which_networks_can_inherit():
    with torch.device("meta"):
        tiny, small = timm.create_model("convnext_tiny"), timm.create_model("convnext_small")
        arches = {name: SCFormer(name).arch for name in ("l", "ml", "m")}
        no_sca = SCFormer(dict(base="l", mixers=[["ilr"] * n for n in (4, 4, 16, 4)])).arch
        iformer = IFormer("l").arch
    assert [can_inherit(arch, tiny) for arch in arches.values()] == [True, True, False]
    assert not can_inherit(arches["l"], small)  # Its third stage has 27 blocks.
    assert not can_inherit(no_sca, tiny)
    assert not can_inherit(iformer, tiny)


@pytest.mark.parametrize(
    ("arch", "source", "expected"),
    [
        ("l", None, "convnext_tiny.in12k_ft_in1k"),
        ("ml", None, "convnext_tiny.in12k_ft_in1k"),
        ("m", None, "convnext_pico.d1_in1k"),
        ("s", None, "convnext_atto.d2_in1k"),
        ("xs", None, "convnext_atto.d2_in1k"),
        ("xxs", None, "convnext_atto.d2_in1k"),
        ("m", "l", "convnext_tiny.in12k_ft_in1k"),
        ("m", "s", "convnext_atto.d2_in1k"),
    ],
)
def test_the_default_teacher(arch, source, expected):
    source = source and InitialWeights.parse(source).read()
    assert teachers.choose_teacher(None, SCFormer.variants[arch], source, None) == (expected, True)


@pytest.mark.parametrize(
    ("recorded", "has_classifier", "expected"),
    [
        ("convnext_pico.d1_in1k", True, "convnext_pico.d1_in1k"),
        ("someone/convnext", True, "convnext_tiny.in12k_ft_in1k"),
        ("convnext_pico.d1_in1k", False, "resnet18.a1_in1k"),
    ],
)
def test_the_default_teacher_follows_that_of_the_source(recorded, has_classifier, expected):
    model, path = distiller(), Path("source.pth")
    classifier = model.classifier_state() if has_classifier else None
    save_backbone(model.backbone, path, classifier=classifier, warm_start=dict(teacher=recorded))
    source = InitialWeights.parse(path).read()
    chosen = teachers.choose_teacher(None, model.backbone.arch, source, None)
    assert chosen == (expected, has_classifier)


def test_a_network_that_cannot_inherit_is_taught_by_resnet_18():
    for arch in (SCFormer(TINY_ARCH).arch, IFormer.variants["s"]):
        assert teachers.choose_teacher(None, arch, None, None) == ("resnet18.a1_in1k", False)


def warm_start(shapes, output="start.pth", **keywords):
    settings = dict(arch=ARCH, teacher=TEACHER, steps=4, batch_size=4, crop_size=64)
    return mmscformer.warm_start(images=shapes / "images", output=output, **settings | keywords)


def test_the_command_inherits_once_resumes_bit_for_bit_and_saves_a_classifier(shapes, log):
    whole = saved(warm_start(shapes, "whole.pth"))["state_dict"]
    assert whole["head.fc.weight"].shape == (7, 48)
    first_conv = whole["backbone.stem.0.conv.weight"]
    assert first_conv.square().mean().sqrt() == pytest.approx(FOR_FINE_TUNING.first_conv)
    assert load_backbone(SCFormer(ARCH), "whole.pth") == len(SCFormer(ARCH).state_dict())
    hooks = [dict(type="SameWarmStartHook"), dict(type="CalibrationHook", inherit=True)]
    with pytest.raises(TrainingStopped):
        warm_start(shapes, cfg_options={"custom_hooks": [*hooks, fault("sigterm", 1)]})
    resumed = saved(warm_start(shapes, teacher=None, resume=True))["state_dict"]
    assert_same_tensors(resumed, whole)
    assert log().count("Fitting the student") == 2
    assert "too large for float16" not in log()


def test_a_second_teacher_is_learned_from_and_adds_nothing_to_the_file(shapes, resnet, log):
    options = {"+model.second_teacher": SECOND_TEACHER, "default_hooks.logger.interval": 1}
    state = saved(warm_start(shapes, cfg_options=options))["state_dict"]
    assert "loss_second_teacher: " in log()
    assert {key.partition(".")[0] for key in state} == {"backbone", "neck", "head"}


def test_weights_that_float16_cannot_run_are_reported(shapes, monkeypatch, log):
    monkeypatch.setattr(rescaling, "_MAX_VARIANCE", float("inf"))
    huge = dataclasses.replace(FOR_FINE_TUNING, stream=1e3)
    monkeypatch.setattr("mmscformer.pretraining.train.FOR_FINE_TUNING", huge)
    warm_start(shapes, steps=1)
    assert "too large for float16" in log()


def test_a_batch_counter_beyond_float16_is_not_reported(shapes, log):
    source = SCFormer(ARCH)
    source.stem[0].norm.num_batches_tracked += 70_000
    save_backbone(
        source,
        Path("long.pth"),
        classifier=distiller().classifier_state(),
        warm_start=dict(teacher=TEACHER),
    )
    state = saved(warm_start(shapes, grow_from="long.pth", steps=1))["state_dict"]
    assert state["backbone.stem.0.norm.num_batches_tracked"] > torch.finfo(torch.float16).max
    assert "too large for float16" not in log()


def test_without_a_teacher_the_command_inherits_the_default_convnext(shapes, monkeypatch):
    def without_download(name):
        return timm.create_model(name, ls_init_value=0.5).eval().requires_grad_(False)

    target = "mmscformer.pretraining.classifier_distiller.load_timm_model"
    monkeypatch.setattr(target, without_download)
    few_crops = {"+custom_hooks.1.crops": 8}
    stored = saved(warm_start(shapes, arch="xxs", teacher=None, steps=1, cfg_options=few_crops))
    assert stored["meta"]["warm_start"]["teacher"] == "convnext_atto.d2_in1k"
    assert stored["state_dict"]["head.fc.weight"].shape == (1000, 192)


def test_a_narrow_student_is_distilled_from_random_weights(shapes):
    state = saved(warm_start(shapes, arch=TINY_ARCH))["state_dict"]
    assert list(state) == list(SCFormer(TINY_ARCH).state_dict())


def test_a_run_that_began_without_inheriting_is_resumed_without(shapes, monkeypatch):
    stop = {"custom_hooks": [dict(type="SameWarmStartHook"), fault("sigterm", 1)]}
    with monkeypatch.context() as earlier_release, pytest.raises(TrainingStopped):
        earlier_release.setattr(teachers, "can_inherit", lambda *_: False)
        warm_start(shapes, cfg_options=stop)
    assert "stem.0.conv.weight" in saved(warm_start(shapes, resume=True))["state_dict"]


def test_going_on_from_a_result_keeps_its_classifier(shapes):
    first = warm_start(shapes, "first.pth")
    frozen = {"optim_wrapper.optimizer.lr": 1e-12}
    second = warm_start(shapes, grow_from=first, seed=1, cfg_options=frozen)
    heads = [saved(path)["state_dict"]["head.fc.weight"] for path in (first, second)]
    torch.testing.assert_close(*heads)


def test_a_grown_student_keeps_the_classifier_of_its_source(shapes):
    small = warm_start(shapes, "small.pth")
    doubled = ARCH | dict(channels=(32, 56, 80, 96))
    frozen = {"optim_wrapper.optimizer.lr": 1e-12}
    large = warm_start(shapes, arch=doubled, grow_from=small, cfg_options=frozen)
    pooled = torch.randn(5, 48)
    logits = []
    for path, features in ((small, pooled), (large, pooled.repeat_interleave(2, 1))):
        state = saved(path)["state_dict"]
        norm = state["neck.norm.weight"], state["neck.norm.bias"]
        normalised = F.layer_norm(features, features.shape[1:], *norm)
        logits.append(F.linear(normalised, state["head.fc.weight"], state["head.fc.bias"]))
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_compiled_blocks_are_fitted_as_eager_ones_are(shapes, log):
    def first_norm(name, **options):
        options |= {"optim_wrapper.optimizer.lr": 1e-12, "+custom_hooks.1.crops": 16}
        state = saved(warm_start(shapes, name, steps=1, cfg_options=options))["state_dict"]
        return state["backbone.stages.2.blocks.1.norm2.weight"]

    compiled = first_norm("compiled.pth", **{"+compile_backbone": dict(backend="eager")})
    torch.testing.assert_close(compiled, first_norm("eager.pth"))
    assert "on 16 crops" in log()


def test_a_smaller_student_is_cut_from_the_result_and_learns_the_classes_too(shapes):
    large = warm_start(shapes, "large.pth", int8=True)
    smaller = ARCH | dict(channels=(8, 16, 24, 32), depths=(1, 2, 4, 2))
    stored = saved(warm_start(shapes, arch=smaller, grow_from=large))
    assert stored["state_dict"]["head.fc.weight"].shape == (7, 32)
    assert stored["meta"]["warm_start"]["grown_from"] == Path(large).name
