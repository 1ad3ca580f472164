import random
from pathlib import Path

import pytest
import torch

from mmscformer import SCFormer
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.errors import CheckpointError, ConfigError
from mmscformer.pretraining.crops import UnlabelledCrops
from mmscformer.pretraining.growing import grow
from mmscformer.pretraining.initialising import load_source
from mmscformer.signals import TrainingStopped

from ..engine.faults import fault
from ..helpers import TINY_ARCH, assert_same_tensors, saved, tiny_backbone
from .test_warm_start import warm_start

DOUBLED = {**TINY_ARCH, "channels": (16, 16, 32, 32), "depths": (2, 4, 3, 2)}

pytestmark = pytest.mark.usefixtures("resnet")


def test_twice_the_width_and_more_blocks_compute_the_same_features():
    small, large, images = tiny_backbone("SCFormer"), SCFormer(DOUBLED), torch.randn(2, 3, 96, 64)
    grow(small, large, images)
    for actual, expected in zip(large(images), small(images), strict=True):
        torch.testing.assert_close(actual, expected.repeat_interleave(2, 1), atol=1e-4, rtol=1e-4)


def test_the_copies_of_a_channel_and_the_new_blocks_can_learn():
    large, images = SCFormer(DOUBLED), torch.randn(4, 3, 64, 64)
    grow(tiny_backbone("SCFormer"), large, images)
    large.train()(images)[-1].pow(3).mean().backward()
    first, second = large.stem[0].conv.weight.grad[:2]
    assert torch.cosine_similarity(first.flatten(), second.flatten(), 0) < 0.999
    for block in large.stages[2].blocks[1:]:
        assert block.ffn.reduce.weight.grad.any()
        assert any(parameter.grad.any() for parameter in block.mixer.parameters())


@torch.no_grad()
def test_a_new_block_standardises_the_large_stream_of_an_inherited_network():
    large, images = SCFormer("m"), torch.randn(4, 3, 96, 96)
    grow(load_source("s"), large, images)
    new_block, sizes = large.stages[2].blocks[8], []
    for norm in (new_block.norm1, new_block.norm2):
        norm.register_forward_hook(lambda _, inputs, output: sizes.append(float(output.std())))
    large(images)
    assert sizes == pytest.approx([1, 1], abs=0.05)


# XS has narrower FFNs than XXS in its first stage, and ML has no depthwise convs in its second.
@pytest.mark.parametrize(
    ("source", "arch", "min_cosine"),
    [("xxs", "xs", 0.9), ("s", "m", 0.99), ("s", "ml", 0.85), ("m", "ml", 0.8)],
)
def test_real_weights_keep_their_features_on_unseen_photos(shared_data, source, arch, min_cosine):
    random.seed(0)  # It places the crops.
    dataset = UnlabelledCrops([str(shared_data / "imagenet_200")], 96)
    images = (torch.stack([dataset[index]["inputs"] for index in range(20)]) / 255 - 0.45) / 0.225
    small, large = load_source(source), SCFormer(arch)
    grow(small, large, images[:16])
    with torch.no_grad():
        actual, expected = large(images[16:])[-1], small(images[16:])[-1]
    expected = torch.nn.functional.interpolate(expected[:, None], actual.shape[1:])[:, 0]
    assert torch.cosine_similarity(actual, expected).mean() > min_cosine


def test_the_command_grows_once_and_resumes_only_from_the_same_source(shapes):
    small = tiny_backbone("SCFormer")
    save_backbone(small, Path("small.pth"))
    job = dict(arch=DOUBLED, grow_from="small.pth")
    whole = saved(warm_start(shapes, "whole.pth", **job))
    assert whole["meta"]["warm_start"]["grown_from"] == "small.pth"
    torch.testing.assert_close(
        whole["state_dict"]["stem.0.conv.weight"][::2], small.stem[0].conv.weight, atol=0.03, rtol=0
    )
    hooks = [dict(type="SameWarmStartHook"), dict(type="GrowHook", source="small.pth")]
    with pytest.raises(TrainingStopped):
        warm_start(shapes, cfg_options={"custom_hooks": [*hooks, fault("sigterm", 1)]}, **job)
    with pytest.raises(CheckpointError, match="grown_from"):
        warm_start(shapes, arch=DOUBLED, resume=True)
    resumed = saved(warm_start(shapes, resume=True, **job))
    assert_same_tensors(resumed["state_dict"], whole["state_dict"])


@pytest.mark.parametrize(
    ("arch", "source", "error", "message"),
    [
        (dict(base="xxs", depths=(2, 2, 12, 2)), "s", ConfigError, "nowhere larger"),
        ("iformer_s", "xxs", ConfigError, "Only an SCFormer"),
        (dict(base="s", num_heads=(1, 1, 1, 1)), "xxs", ConfigError, "num_heads"),
        ("s", "resnet.pth", CheckpointError, "does not record an SCFormer"),
    ],
)
def test_what_cannot_be_grown_is_refused_before_any_work(shapes, arch, source, error, message):
    with pytest.raises(error, match=message):
        warm_start(shapes, arch=arch, grow_from=source)
    assert not Path("work_dirs").exists()
