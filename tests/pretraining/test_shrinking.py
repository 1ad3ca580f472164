import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from mmscformer import SCFormer
from mmscformer.pretraining.crops import UnlabelledCrops
from mmscformer.pretraining.initialising import load_source
from mmscformer.pretraining.least_squares import as_rows
from mmscformer.pretraining.shrinking import shrink

from ..helpers import TINY_ARCH, randomise


@torch.no_grad()
def test_blocks_and_neurons_that_do_nothing_are_the_ones_to_go():
    small_arch = {**TINY_ARCH, "depths": (2, 2, 4, 2), "expansions": (2, 2, 2, 2)}
    large = randomise(SCFormer({**small_arch, "depths": (2, 2, 6, 2), "expansions": (4, 4, 4, 4)}))
    for stage in large.stages:
        for block in stage.blocks:
            block.ffn.reduce.weight[:, ::2] = 0
    for parameter in large.stages[2].blocks[2:4].parameters():
        parameter.zero_()
    small = SCFormer(small_arch)
    shrink(large, small, torch.randn(32, 3, 64, 64))
    unseen = torch.randn(2, 3, 96, 64)
    for actual, expected in zip(small(unseen), large(unseen), strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


# XXS has wider FFNs than XS in its first stage, and XS has depthwise convs that S lacks.
@pytest.mark.parametrize(("source", "arch"), [("xs", "xxs"), ("s", "xs")])
@torch.no_grad()
def test_real_weights_keep_much_of_their_features_on_unseen_photos(shared_data, source, arch):
    dataset = UnlabelledCrops([str(shared_data / "imagenet_200")], 128)
    images = (torch.stack([dataset[index]["inputs"] for index in range(80)]) / 255 - 0.45) / 0.225
    large, small = load_source(source), SCFormer(arch)

    def explained_share():
        features, targets = as_rows(small.eval()(images)[2]), as_rows(large.eval()(images)[2])
        ridge = Ridge().fit(features[:-1024], targets[:-1024])
        return r2_score(targets[-1024:], ridge.predict(features[-1024:]))

    untrained = explained_share()
    shrink(large, small, images[:64])
    assert explained_share() > untrained + 0.25
