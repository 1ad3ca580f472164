import pytest
import torch
import torch.nn.functional as F
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS, DefaultScope
from mmpretrain.structures import DataSample

import mmscformer
from mmscformer.errors import ConfigError

from ..helpers import config, saved
from .folders import draw_folders, tiny_classifier

# Parameters, weight decay, drop path, auto augment, Mixup's alpha.
PAPER = {
    "xxs": (1_939_621, 0.01, 0, False, None),
    "xs": (3_863_794, 0.015, 0, False, 0.1),
    "s": (6_709_831, 0.02, 0.02, True, 0.2),
    "m": (11_816_680, 0.025, 0.05, True, 0.5),
    "ml": (23_013_207, 0.025, 0.1, True, 0.6),
    "l": (31_389_890, 0.05, 0.2, True, 0.8),
}


def build(cfg):
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        return MODELS.build(cfg.model)


@pytest.mark.parametrize("arch", PAPER)
def test_each_variant_has_the_papers_values(arch):
    parameters, decay, drop_path, auto_augment, alpha = PAPER[arch]
    cfg = config(f"scformer_{arch}_300e_in1k_distill")
    assert (cfg.model.teacher, cfg.randomness.seed) == ("regnety_160.deit_in1k", 0)
    assert sum(p.numel() for p in build(cfg).parameters()) == parameters  # And no download.
    assert cfg.optim_wrapper.optimizer == dict(type="AdamW", lr=2e-3, weight_decay=decay)
    assert cfg.model.backbone.drop_path_rate == drop_path
    steps = {step.type: step for step in cfg.train_dataloader.dataset.pipeline}
    assert ("RandAugment" in steps) == auto_augment
    assert (steps["RandomResizedCrop"].scale, steps["RandomErasing"].erase_prob) == (224, 0.25)
    mixing = [dict(type="Mixup", alpha=alpha), dict(type="CutMix", alpha=1)]
    assert cfg.model.get("train_cfg") == (dict(augments=mixing) if alpha else None)


def test_what_the_variants_share():
    cfg = config("scformer_s_300e_in1k")
    assert (cfg.train_cfg.max_epochs, cfg.auto_scale_lr.base_batch_size) == (300, 2048)
    assert [(s.type, s.get("end")) for s in cfg.param_scheduler] == [
        ("LinearLR", 5),
        ("CosineAnnealingLR", None),
    ]
    assert cfg.optim_wrapper.type == "AmpOptimWrapper"
    assert cfg.accumulate == "auto"
    assert cfg.train_dataloader.sampler.type == "RepeatAugSampler"
    assert cfg.model.head.loss.label_smooth_val == 0.1
    assert (1 - cfg.custom_hooks[0].momentum, cfg.custom_hooks[0].update_buffers) == (0.9995, True)
    _, resize, crop, _ = cfg.val_dataloader.dataset.pipeline
    assert crop.crop_size / resize.scale == pytest.approx(0.9, abs=0.005)


def test_only_weight_matrices_decay():
    cfg = tiny_classifier()
    model = build(cfg)
    groups = build_optim_wrapper(model, cfg.optim_wrapper).optimizer.param_groups
    decayed = {id(p) for group in groups if group["weight_decay"] for p in group["params"]}
    assert decayed == {id(p) for p in model.parameters() if p.ndim in (2, 4)}
    assert {"neck.norm.weight", "head.fc.weight"} <= set(model.state_dict())


def test_the_total_batch_is_reached_by_accumulation_with_mixed_batches(log):
    options = {"train_dataloader.batch_size": 2, "auto_scale_lr.base_batch_size": 6}
    runner = mmscformer.train(tiny_classifier(draw_folders(), "scformer_s_300e_in1k", options))
    assert (runner.accumulate, runner.total_batch, runner.iter) == (3, 6, 2)
    assert "will still be 100% the initial ones" in log()
    assert "from scratch" not in log()


def test_distillation_against_a_direct_computation(resnet18, shared_data):
    import timm
    from PIL import Image
    from torchvision.transforms.functional import normalize, pil_to_tensor

    options = {"model.teacher": resnet18, "model.teacher_weight": 0.25}
    model = build(tiny_classifier(name="scformer_xxs_300e_in1k_distill", options=options))
    # The student's normalisation differs from the teacher's, and must not affect the teacher.
    model.data_preprocessor.mean += 40
    photos = sorted((shared_data / "imagenet_200").glob("*/*"))[:3]
    rgb = torch.stack(
        [pil_to_tensor(Image.open(p).convert("RGB").resize((160, 160))) for p in photos]
    )
    labels = torch.tensor([1, 2, 3])
    samples = [DataSample().set_gt_label(label) for label in labels.tolist()]
    batch = model.data_preprocessor({"inputs": rgb.flip(1), "data_samples": samples}, True)
    losses = model.train()(**batch, mode="loss")

    teacher = timm.create_model(resnet18, pretrained=True).eval()
    picked = teacher(normalize(rgb / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))).argmax(1)
    logits = model(batch["inputs"])
    assert len(set(picked.tolist())) == 3
    torch.testing.assert_close(losses["loss_teacher"], 0.25 * F.cross_entropy(logits, picked))
    smoothed = F.cross_entropy(logits, labels, label_smoothing=0.1)
    torch.testing.assert_close(losses["loss_labels"], 0.75 * smoothed)


def test_a_distilled_checkpoint_holds_no_teacher_and_needs_none():
    import timm

    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), "teacher.pth")
    name, options = "scformer_s_300e_in1k_distill", {"model.teacher": "test_resnet=teacher.pth"}
    mmscformer.train(tiny_classifier(draw_folders(), name, options), work_dir="run")
    checkpoint = saved("run/epoch_1.pth")
    assert {key.split(".")[0] for key in checkpoint["state_dict"]} == {"backbone", "neck", "head"}
    assert not any("teacher" in key for key in checkpoint["ema_state_dict"])
    assert "accuracy/top1" in mmscformer.test(tiny_classifier(), "run/epoch_1.pth")

    draw_folders("two", ["red", "green"])
    with pytest.raises(ConfigError, match="has 3 classes, and the data has 2"):
        mmscformer.train(tiny_classifier("two", name, options), work_dir="other")
