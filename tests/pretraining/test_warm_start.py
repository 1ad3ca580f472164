import itertools
import json
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

import mmscformer
from mmscformer.checkpoint.load_timm import load_timm_model
from mmscformer.checkpoint.reading import read_checkpoint
from mmscformer.cli import main
from mmscformer.errors import CheckpointError, ConfigError, UserError
from mmscformer.pretraining.crops import UnlabelledCrops
from mmscformer.pretraining.distiller import FeatureDistiller
from mmscformer.signals import TrainingStopped

from ..engine.faults import fault
from ..helpers import TINY_ARCH, assert_same_tensors, saved, tiny_config

TEACHER = "test_resnet=resnet.pth"

pytestmark = pytest.mark.usefixtures("resnet")


def warm_start(shapes, output="start.pth", **keywords):
    settings = dict(arch=TINY_ARCH, teacher=TEACHER, steps=4, batch_size=4, crop_size=64)
    return mmscformer.warm_start(images=shapes / "images", output=output, **settings | keywords)


def test_the_loss_against_a_direct_computation(resnet):
    backbone = dict(type="SCFormer", arch=TINY_ARCH)
    model = FeatureDistiller(backbone, TEACHER, stage_weights=(1, 2, 3, 4))
    crops = torch.randint(0, 256, (3, 3, 64, 64), dtype=torch.uint8)
    losses = model.train()(crops)

    def normalised(mean, std):
        return (crops / 255 - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    ours = model.backbone(normalised([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    theirs = normalised(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"])
    _, *targets = resnet.forward_intermediates(theirs, intermediates_only=True)
    for stage, target in enumerate(targets):
        variance, mean = torch.var_mean(target, (0, 2, 3), correction=0, keepdim=True)
        target = F.normalize((target - mean) / (variance + 1e-5).sqrt())
        cosine = (F.normalize(model.adapters[stage](ours[stage])) * target).sum(1).mean()
        torch.testing.assert_close(losses[f"loss_stride{4 << stage}"], (stage + 1) * (1 - cosine))


def test_it_learns_and_its_file_starts_a_segmentor(shapes, log):
    options = {"default_hooks.logger.interval": 10, "log_processor.window_size": 10}
    path = warm_start(shapes, "start.safetensors", steps=30, work_dir="run", cfg_options=options)
    lines = next(Path("run").glob("*/vis_data/scalars.json")).read_text().splitlines()
    first, *_, last = (json.loads(line)["loss"] for line in lines)
    assert last < 0.95 * first
    assert "eta: " in log()
    assert "from scratch" not in log()
    stored = read_checkpoint(path)
    assert list(stored["state_dict"].keys() ^ mmscformer.SCFormer(TINY_ARCH).state_dict()) == []
    assert stored["meta"]["warm_start"] == dict(teacher=TEACHER, pictures=9, crop_size=64, steps=30)
    assert not any("teacher" in key for key in saved("run/iter_30.pth")["state_dict"])

    cfg = tiny_config("seg", shapes, {"model.backbone.frozen_stages": 4, "train_cfg.max_iters": 1})
    loaded = mmscformer.train(cfg, pretrained=path).model.backbone.state_dict()
    assert_same_tensors(loaded, {key: stored["state_dict"][key] for key in loaded})


def test_it_resumes_bit_for_bit_but_only_with_the_same_teacher(shapes):
    warm_start(shapes, "whole.pth")
    hooks = [dict(type="SameWarmStartHook"), fault("sigterm", 1)]
    with pytest.raises(TrainingStopped):
        warm_start(shapes, cfg_options={"custom_hooks": hooks})
    assert not Path("start.pth").exists()
    torch.save(timm.create_model("test_resnet").state_dict(), "other.pth")
    with pytest.raises(CheckpointError, match="Give the same arguments"):
        warm_start(shapes, resume=True, teacher="test_resnet=other.pth")
    warm_start(shapes, resume=True)
    assert_same_tensors(saved("start.pth")["state_dict"], saved("whole.pth")["state_dict"])


def test_resuming_with_other_shares_warns(shapes, log):
    images = [shapes / "images/train", shapes / "images/val"]
    settings = dict(teacher=TEACHER, steps=4, batch_size=2, crop_size=64)
    stop = {"custom_hooks": [dict(type="SameWarmStartHook"), fault("sigterm", 1)]}
    with pytest.raises(TrainingStopped):
        mmscformer.warm_start("xxs", images, "w.pth", shares=[3, 1], cfg_options=stop, **settings)
    mmscformer.warm_start("xxs", images, "w.pth", shares=[1, 3], resume=True, **settings)
    assert "data has changed" in log()


def test_the_command_with_the_default_teacher_takes_a_configs_training_images(
    shapes, resnet18, capsys
):
    tiny_config("det", shapes).dump("mine.py")
    words = "warm-start --arch IFormer_S --images mine.py -o w.pth --steps 1 --batch-size 2"
    assert main(words.split()) == 0
    record = saved("w.pth")["meta"]["warm_start"]
    assert (record["teacher"], record["pictures"]) == (resnet18, 6)
    assert "--pretrained w.pth" in capsys.readouterr().out
    assert main(words.split()) == 1
    assert "--force" in capsys.readouterr().err


def test_crops_are_rgb_for_any_image_and_bad_files_are_skipped(log):
    Path("p").mkdir()
    Image.new("RGB", (3000, 900), (250, 0, 9)).save("p/large.png")
    Image.new("RGBA", (1, 7), (250, 0, 9)).save("p/thin.png")
    Image.effect_noise((99, 99), 50).save("p/damaged.png")
    whole = Path("p/damaged.png").read_bytes()
    Path("p/damaged.png").write_bytes(whole[:100] + bytes(3000) + whole[3100:])
    Path("p/empty.jpg").touch()
    crops = UnlabelledCrops(["p"])
    random.seed(0)
    for index in range(len(crops)):
        crop = crops[index]["inputs"]
        assert crop.shape == (3, 128, 128)
        assert np.unique(crop.flatten(1), axis=1).tolist() == [[250], [0], [9]]
    assert "empty.jpg" in log()
    assert re.search(r"Skipping \S*damaged\.png", log())
    assert UnlabelledCrops(["p/thin.png"]).crop_size == 64


def test_the_time_left_allows_for_crops_that_are_still_to_grow(shapes, log, monkeypatch):
    # The timer reads its clock twice in a step, which so takes 120 seconds.
    clock = SimpleNamespace(time=itertools.count(step=60).__next__)
    monkeypatch.setattr("mmengine.hooks.iter_timer_hook.time", clock)
    warm_start(shapes, steps=4, crop_size=96, cfg_options={"default_hooks.logger.interval": 1})
    # Three fifths of the run are at 64 pixels, and the rest has 2.25 times the area. After one
    # step, that is 1.5 x 3 steps; after two, 1.67 x 2; and after three, 2 x 1.
    shown = re.findall(r"eta: 0:(\d+):(\d+)", log())
    seconds_left = [60 * int(minutes) + int(seconds) for minutes, seconds in shown]
    assert seconds_left == pytest.approx([540, 400, 240, 0], abs=1)


def test_crops_grow_and_each_source_gives_its_share(monkeypatch):
    for name, count, red in (("few", 1, 255), ("many", 9, 0)):
        Path(name).mkdir()
        for number in range(count):
            Image.new("RGB", (80, 70), (red, 0, 0)).save(f"{name}/{number}.png")
    batches, forward = [], FeatureDistiller.forward

    def recording_forward(self, inputs, **options):
        batches.append(inputs)
        return forward(self, inputs, **options)

    monkeypatch.setattr(FeatureDistiller, "forward", recording_forward)
    settings = dict(teacher=TEACHER, steps=13, batch_size=8, crop_size=128, shares=[3, 1])
    mmscformer.warm_start(TINY_ARCH, ["few", "many"], "w.pth", float16=True, **settings)
    # The steps per crop size are in the ratio 1/64 : 1/96 : 1/128.
    assert [batch.shape[-1] for batch in batches] == [64] * 6 + [96] * 4 + [128] * 3
    is_red = torch.cat([batch[:, 0, 0, 0] for batch in batches]) == 255
    assert 0.6 < is_red.float().mean() < 0.9
    assert saved("w.pth")["state_dict"]["stem.0.conv.weight"].dtype == torch.float16


def test_teacher_and_student_see_the_same_blend():
    model = FeatureDistiller(dict(type="SCFormer", arch=TINY_ARCH), TEACHER, mixup=1)
    seen = []
    for module in (model.normalise, model.teacher.network):
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.tensor([0, 255]).view(2, 1, 1, 1).expand(2, 3, 64, 64))
    assert torch.equal(*seen)
    assert 0 < seen[0][0].mean() < 0.5 < seen[0][1].mean() < 1


@pytest.mark.parametrize("crops", [None, dict(type="GrowingCrops")])
def test_a_run_is_resumed_with_the_recipe_that_it_began_with(shapes, log, crops):
    adamw = {"optim_wrapper.optimizer.type": "AdamW"}
    begun = adamw | {"custom_hooks": [dict(type="SameWarmStartHook"), fault("sigterm", 1)]}
    if crops is None:
        begun |= {"optim_wrapper.paramwise_cfg": None, "train_dataloader.batch_sampler": None}
    with pytest.raises(TrainingStopped):
        warm_start(shapes, work_dir="run", cfg_options=begun)
    warm_start(shapes, work_dir="run", resume="auto", cfg_options=crops and adamw)
    assert "after 0 epochs, 2 iterations" in log()
    recipe = saved("run/iter_4.pth")["meta"]["run"]["recipe"]
    assert recipe["data"]["batch_sampler"] == crops
    assert recipe["schedule"]["optim_wrapper"]["optimizer"]["lr"] == (0.012 if crops else 3e-3)


def test_a_folder_from_the_hub_loads_with_its_own_normalisation(resnet):
    from safetensors.torch import save_file

    Path("hub").mkdir()
    save_file(resnet.state_dict(), "hub/model.safetensors")
    described = dict(architecture="test_resnet", pretrained_cfg=dict(mean=[0.1] * 3, std=[2] * 3))
    Path("hub/config.json").write_text(json.dumps(described))
    for source in ("hub", "hub/model.safetensors"):
        model = load_timm_model(source)
        assert_same_tensors(model.state_dict(), resnet.state_dict())
        assert model.pretrained_cfg["mean"] == [0.1] * 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(teacher="resnet1"), "neither a file nor a timm model"),
        (dict(teacher="resnet.pth"), "NAME=FILE"),
        (dict(teacher="resnet18=resnet.pth"), "holds timm's resnet18"),
        (dict(teacher="test_resnet=gone.pth"), "no checkpoint at"),
        (dict(teacher="resnet34=shallow.pth"), "holds timm's resnet34"),
        (dict(teacher="test_resnet.typo=resnet.pth"), "Invalid pretrained tag"),
        (dict(crop_size=50), "multiple of 32"),
        (dict(shares=[1, 2]), "for each of the 1 --images"),
        (dict(batch_size=1), "2 or more"),
        (dict(output="start.py"), "must be a .pth or .safetensors"),
    ],
)
def test_mistakes(shapes, keywords, message):
    torch.save({"conv1.weight": torch.zeros(64, 3, 7, 7)}, "shallow.pth")
    with pytest.raises(UserError, match=message):
        warm_start(shapes, **keywords)


def test_a_teacher_without_stages_is_refused(shapes):
    torch.save(timm.create_model("test_vit").state_dict(), "vit.pth")
    with pytest.raises(ConfigError, match="staged network"):
        warm_start(shapes, teacher="test_vit=vit.pth")
