"""How init chooses the weights, the size and the length."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image

import mmscformer
from mmscformer.apis.init import dry_run
from mmscformer.cli import main
from mmscformer.errors import CheckpointError, ConfigError
from mmscformer.inference.load_model import build_model

from ..det import quirks
from ..helpers import TINY_ARCH, TINY_BACKBONE, assert_same_tensors, randomise, saved
from . import scenes

STANDING_STILL = {"report": False, "optim_wrapper.optimizer.lr": 0.0, "train_cfg.max_iters": 1}
FEW_OBJECTS = {
    "report": False,
    "model.train_cfg.rcnn.sampler.num": 8,
    "model.test_cfg.rpn.max_per_img": 8,
}


def instances(*changes):
    scenes.write_instances(*changes)
    return mmscformer.DetectionData(train_ann="labels.json", train_images="images")


def regions(classes="abcd"):
    scenes.write_semantic()
    folders = dict(train_images="images", train_masks="masks")
    return mmscformer.SegmentationData(**folders, classes=list(classes))


def init(data, **options):
    settings = dict(device="cpu", timing=False, force=True) | options
    written = mmscformer.init_config("mine.py", data, **settings)
    return mmscformer.load_config(written.path), "\n".join(written.choices)


def save_model(cfg, path, options=None):
    """Save a checkpoint with random weights, in the format of the toolboxes' own tools."""
    state = randomise(build_model(mmscformer.load_config(cfg, options))).state_dict()
    torch.save({"state_dict": state, "meta": {"dataset_meta": {"classes": cfg.classes}}}, path)
    return state


@pytest.mark.parametrize("data", [instances, regions])
def test_the_starter_weights_come_with_their_recipe(dummy_starter, data, log):
    cfg, choices = init(data(), arch="xxs", size=64)
    options = STANDING_STILL | (FEW_OBJECTS if data is instances else {})
    runner = mmscformer.train(cfg, cfg_options=options | {"optim_wrapper.optimizer.lr": 1e-12})
    loaded = dict(runner.model.backbone.named_parameters())
    torch.testing.assert_close(loaded, {key: dummy_starter[key] for key in loaded})
    assert "starter weights" in choices
    assert "from scratch" not in log()
    groups = runner.optim_wrapper.optimizer.param_groups
    lrs = {id(group["params"][0]): group["initial_lr"] for group in groups}
    backbone_lr = lrs[id(loaded["stages.2.downsample.conv.weight"])]
    head_lr = lrs[id(groups[-1]["params"][0])]
    assert 0 < backbone_lr <= head_lr
    assert cfg.optim_wrapper.optimizer.type == "MuonWithAdamW"
    assert max(cfg.scale) == 64


@pytest.mark.parametrize(
    ("data", "device", "periods"),
    [
        (regions, "cpu", (4, 4)),
        (regions, "cuda", (1, 1)),
        (instances, "cpu", (4, 1)),
        (instances, "cuda", (1, 1)),
    ],
)
def test_the_optimiser_suits_the_task_and_the_device(dummy_starter, data, device, periods):
    cfg, _ = init(data(), arch="xxs", size=64, device=device)
    model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("backbone", "head")})
    wrapper = cfg.optim_wrapper.pop("type")
    assert wrapper == {"cpu": "BFloat16OptimWrapper", "cuda": "SafeAmpOptimWrapper"}[device]
    backbone, *_, head = build_optim_wrapper(model, cfg.optim_wrapper).param_groups[:4]
    assert backbone["lr"] == pytest.approx(0.2 * head["lr"])
    assert (backbone["period"], head["period"]) == periods


@pytest.mark.parametrize(
    ("free_mb", "images_that_fit", "expected"),
    [(1000, 8, 8), (500, 8, 4), (1000, 5, 4), (100, 8, 2), (1000, 1, None)],
)
def test_the_batch_is_halved_until_it_fits_the_gpu(monkeypatch, free_mb, images_that_fit, expected):
    """A step of this model takes 64 MB for each image."""

    class Model(torch.nn.Linear):
        def train_step(self, batch, optimiser):
            if len(batch["inputs"]) > images_that_fit:
                raise torch.cuda.OutOfMemoryError
            return dict(loss=torch.empty(len(batch["inputs"]), 16_000_000)[0, 0])

    cfg, _ = init(instances(), arch="xxs", size=64)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_mb * 1e6, 2e9))
    with DefaultScope.overwrite_default_scope("mmdet"):
        if expected:
            assert dry_run.largest_batch(Model(8, 8), cfg, 8) == expected
        else:
            with pytest.raises(ConfigError, match="smaller --size"):
                dry_run.largest_batch(Model(8, 8), cfg, 8)


def test_a_gpu_plan_has_the_batch_that_was_measured_and_the_epochs_asked_for(monkeypatch):
    monkeypatch.setattr("mmscformer.apis.init.trains_on_gpu", lambda: True)
    monkeypatch.setattr(dry_run, "largest_batch", lambda model, cfg, size: size // 2)
    monkeypatch.setattr(dry_run, "time_training", lambda *_: (1, 1))
    written = mmscformer.init_config("gpu.py", instances(), arch="xxs", size=1333, epochs=100)
    cfg = mmscformer.load_config(written.path)
    assert (cfg.train_dataloader.batch_size, cfg.train_cfg.max_iters) == (4, 100 * 2 / 4)


def test_a_segmentor_that_starts_at_random_has_dice_and_one_learning_rate():
    cfg, _ = init(regions(), arch="xxs", size=64, pretrained=False)
    assert cfg.model.decode_head.loss_decode == dict(type="CrossEntropyWithDice")
    assert cfg.optim_wrapper.optimizer.keys() == {"type", "lr", "weight_decay"}
    assert "custom_keys" not in cfg.optim_wrapper.paramwise_cfg


def test_a_random_start_is_reported(capsys):
    scenes.write_semantic()
    flags = "--arch xxs --no-pretrained"
    command = f"init semantic --train-images images --train-masks masks -o a.py --no-timing {flags}"
    assert main(command.split()) == 0
    output, cfg = capsys.readouterr().out, Config.fromfile("a.py")
    assert "starts from random weights\n" in output
    assert "mmscformer warm-start" in output
    assert "init_cfg" not in cfg.model.backbone
    assert cfg.optim_wrapper.optimizer.type == "AdamW"


def test_minutes_and_epochs_set_the_length(monkeypatch):
    """With a clock on which a step, and a validation image, each take two seconds."""
    ticks = itertools.count(step=2)
    monkeypatch.setattr(dry_run, "time", type("Clock", (), {"perf_counter": ticks.__next__}))
    monkeypatch.setattr(dry_run, "_TIMED_STEPS", 1)
    options = dict(arch="xxs", size=64, timing=True, device=None)
    cfg, choices = init(regions(), minutes=10, **options)
    scoring = 2 * (cfg.train_cfg.max_iters / cfg.train_cfg.val_interval + 1)
    assert cfg.train_cfg.max_iters == (600 - scoring) // 2 // 10 * 10 == 290
    assert "about 10 min on this machine" in choices
    with pytest.raises(ConfigError, match=r"takes 2\.0 s here.*must be \d or more"):
        init(regions(), minutes=0.5, **options)
    cfg, choices = init(regions(), epochs=30)
    assert cfg.train_cfg.max_iters == 30 * 2 // 2
    assert "min on" not in choices


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(size=20), "--size must be from 64"),
        (dict(epochs=0), "positive number"),
        (dict(minutes=float("nan"), timing=True), "positive number"),
        (dict(epochs=1, minutes=1), "Choose one"),
        (dict(minutes=5), "has to time a few steps"),
        (dict(from_checkpoint="xxs.pth", arch="s"), "holds SCFormer-XXS"),
        (dict(from_checkpoint="xxs.pth", pretrained=False), "Choose one"),
        (dict(from_checkpoint="resnet.pth"), "give it with --heads-from"),
        (dict(from_checkpoint="gn.pth"), "missing from the file"),
        (dict(heads_from="resnet.pth", arch="xxs"), "No layer of the neck or heads"),
    ],
)
def test_mistakes_leave_no_config(options, message):
    torch.save(mmscformer.SCFormer("xxs").state_dict(), "xxs.pth")
    torch.save(mmscformer.SCFormer("xxs", norm_cfg=dict(type="GN")).state_dict(), "gn.pth")
    torch.save({"backbone.conv1.weight": torch.ones(1)}, "resnet.pth")
    with pytest.raises((ConfigError, CheckpointError), match=message):
        init(regions(), **options)
    assert not Path("mine.py").exists()


def sparse_images(size=(2000, 1000), box=(1900, 30, 16, 16)):
    """Two images with one object each, and eight with none."""
    Path("images").mkdir()
    images = [dict(id=i, file_name=f"{i}.png") for i in range(10)]
    for image in images:
        Image.new("L", size, image["id"]).save(f"images/{image['file_name']}")
    boxes = [dict(image_id=i, category_id=1, bbox=box) for i in range(2)]
    coco = dict(images=images, annotations=boxes, categories=[dict(id=1, name="a")])
    Path("labels.json").write_text(json.dumps(coco))
    return mmscformer.DetectionData(train_ann="labels.json", train_images="images", masks=False)


def test_images_without_objects_train_and_the_others_are_cropped_to_theirs(dummy_starter):
    cfg, choices = init(sparse_images(), arch="xxs", size=2000, epochs=12)
    assert "7 training" in choices
    assert "1 training objects" in choices
    assert "6 background" in choices
    assert cfg.train_cfg.max_iters * cfg.train_dataloader.batch_size == 84
    with DefaultScope.overwrite_default_scope("mmdet"):
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
        samples = [dataset.prepare_data(i) for i in [0] * 8 + [1, 6]]
    assert [len(sample["data_samples"].gt_instances) for sample in samples] == [1] * 8 + [0, 0]
    assert {sample["inputs"].shape[1:] for sample in samples} == {cfg.crop}
    assert len(dataset) == 7


@pytest.mark.parametrize(
    ("side", "scale", "strides"),
    [
        (5, (640, 320), [4, 8, 16, 32]),
        (16, (500, 250), [8, 16, 32]),
        (80, (200, 100), [8, 16, 32]),
    ],
)
def test_the_scale_on_a_cpu_follows_the_object_size(dummy_starter, side, scale, strides):
    """Objects become 20 pixels, but images shrink by half at most, and grow to 640."""
    data = sparse_images((400, 200), (8, 8, side, side))
    cfg, _ = init(data, arch="xxs")
    assert cfg.scale == scale
    assert cfg.model.roi_head.bbox_roi_extractor.featmap_strides == strides
    assert cfg.model.rpn_head.anchor_generator.strides == [*strides, 64]
    assert (cfg.model.backbone.frozen_stages, cfg.model.backbone.norm_eval) == (1, True)
    on_gpu, _ = init(data, arch="xxs", device="cuda")
    assert on_gpu.scale >= (400, 200)
    assert "frozen_stages" not in on_gpu.model.backbone
    assert on_gpu.model.roi_head.bbox_roi_extractor.featmap_strides[0] == 4


def test_a_classifier_of_mixed_sizes_takes_the_images_usual_shape():
    """Most images are 4:3, although the median width is 120 and the median height 180."""
    sizes = [(120, 90)] * 3 + [(400, 300)] * 2 + [(120, 180)] * 2
    torch.manual_seed(0)
    for split, name, (index, size) in itertools.product(("train", "val"), "ab", enumerate(sizes)):
        Path("photos", split, name).mkdir(parents=True, exist_ok=True)
        noise = torch.randint(256, (6, 6, 3), dtype=torch.uint8).numpy()
        Image.fromarray(noise).resize(size).save(f"photos/{split}/{name}/{split}{name}{index}.png")
    cfg, _ = init(mmscformer.ClassificationData(data="photos"), arch="xxs", size=128)
    assert cfg.scale == (128, 96)


def test_a_rare_class_of_small_objects_sets_the_scale(dummy_starter):
    data = sparse_images((400, 200), (8, 8, 80, 80))
    coco = json.loads(Path("labels.json").read_text())
    large = coco["annotations"][0]
    small = large | dict(id=99, category_id=99, bbox=[8, 8, 25, 25], area=625)
    coco["annotations"] += [*(large | dict(id=i) for i in range(100, 130)), small]
    coco["categories"].append(dict(id=99, name="rare"))
    Path("labels.json").write_text(json.dumps(coco))
    assert init(data, arch="xxs")[0].scale == (320, 160)


def test_a_fine_tuned_detector_continues_in_its_own_shape(dummy_starter):
    data = sparse_images((128, 64), (8, 8, 50, 50))
    first, _ = init(data, arch="xxs")
    source = mmscformer.train(first, cfg_options=FEW_OBJECTS | {"train_cfg.max_iters": 1})
    checkpoint = source.checkpoint_hook.last_ckpt
    _, choices = init(data, size=64, from_checkpoint=checkpoint)  # Too small for its anchors.
    assert "start new: rpn_head" in choices
    cfg, choices = init(data, size=96, from_checkpoint=checkpoint)
    del first.model.backbone["init_cfg"]
    assert "start new: none" in choices
    assert cfg.model == first.model


def test_guesses_about_a_checkpoint_without_a_config_are_reported():
    data = instances()
    first, _ = init(data, arch="xxs", pretrained=False)
    save_model(first, "stock.pth")
    written = mmscformer.init_config("next.py", data, from_checkpoint="stock.pth", timing=False)
    assert "8 groups" in written.notes[-1]
    assert "chosen from the data" in written.notes[-1]
    assert Config.fromfile("next.py").model.neck == first.model.neck


def test_from_a_backbone_alone():
    torch.save(mmscformer.SCFormer("xxs").state_dict(), "start.pth")
    cfg, _ = init(regions(), from_checkpoint="start.pth")
    weights = dict(type="Pretrained", checkpoint=str(Path("start.pth").resolve()))
    assert cfg.model.backbone == dict(type="SCFormer", arch="xxs", init_cfg=weights)


def test_a_detector_continues_with_the_outputs_of_the_classes_that_match():
    def named(*names):
        return instances(quirks.edit_all("categories", lambda _, i: dict(name=names[i])))

    first, _ = init(named("cat", "dog", "bird"), size=64, pretrained=False)
    other_anchors = {"model.rpn_head.anchor_generator.scales": [3.0]}
    options = TINY_BACKBONE | FEW_OBJECTS | other_anchors | {"train_cfg.max_iters": 1}
    source = mmscformer.train(first, work_dir="first", cfg_options=options).checkpoint_hook
    before = saved(source.last_ckpt)["state_dict"]

    cfg, choices = init(named("bird", "fox", "cat"), size=64, from_checkpoint=source.last_ckpt)
    assert cfg.classes == ["cat", "bird", "fox"]
    assert "keep their outputs: 'cat', 'bird'. New: 'fox'" in choices
    assert "start new: none" in choices
    assert cfg.model.backbone.arch.channels == list(TINY_ARCH["channels"])
    model = mmscformer.train(cfg, cfg_options=STANDING_STILL | FEW_OBJECTS).model
    after = dict(model.named_parameters())
    for key, new_rows, old_rows, added_row in [
        ("bbox_head.fc_cls.weight", [0, 1, 3], [0, 2, 3], 2),
        ("bbox_head.fc_reg.bias", [0, 3, 4, 7], [0, 3, 8, 11], 9),
        ("mask_head.conv_logits.weight", [0, 1], [0, 2], 2),
    ]:
        now, then = after[f"roi_head.{key}"], before[f"roi_head.{key}"]
        assert torch.equal(now[new_rows], then[old_rows])
        assert not torch.equal(now[added_row], then[added_row])
    others = [key for key in after if not key.startswith(tuple(cfg.class_layers))]
    assert_same_tensors({k: after[k] for k in others}, {k: before[k] for k in others})


def test_heads_are_taken_from_a_model_with_another_backbone(dummy_starter, log):
    theirs, _ = init(regions(), pretrained=False)
    theirs.classes = ["d", "x", "a"]
    theirs.model.backbone = dict(type="ResNet", depth=18, base_channels=8, stem_channels=8)
    widths = dict(neck=dict(in_channels=[8, 16, 32, 64], out_channels=24))
    widths["decode_head"] = dict(in_channels=[24] * 4, channels=12, num_classes=3)
    source_state = save_model(theirs, "resnet.pth", {"model": widths})

    cfg, choices = init(regions("abcd"), arch="xxs", size=64, heads_from="resnet.pth")
    assert "neck.fpn_convs.0.conv" in choices
    assert "lateral" not in choices
    after = dict(mmscformer.train(cfg, cfg_options=STANDING_STILL).model.named_parameters())
    assert "Taken from" in log()
    assert "neck.fpn_convs.3.conv" in log()
    key = "decode_head.conv_seg.weight"
    assert torch.equal(after[key][[0, 3]], source_state[key][[2, 0]])
    taken = [key for key in after if "scale_heads" in key or "fpn_convs" in key]
    assert_same_tensors({k: after[k] for k in taken}, {k: source_state[k] for k in taken})
    key = "neck.lateral_convs.0.conv.bias"  # It would fit, though its weights do not.
    assert not torch.equal(after[key], source_state[key])
    assert torch.equal(after["backbone.stem.0.conv.weight"], dummy_starter["stem.0.conv.weight"])
