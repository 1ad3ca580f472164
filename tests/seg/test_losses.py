import math

import pytest
import torch
import torch.nn.functional as F

from mmscformer.errors import ConfigError
from mmscformer.seg.losses import CrossEntropyWithDice

# Four pixels by three classes. The last pixel is ignored, and no pixel is of class 2.
PROBABILITIES = torch.tensor([[0.5, 0.25, 0.25], [0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0.1, 0.1, 0.8]])
LOGITS = PROBABILITIES.log().T.reshape(1, 3, 2, 2)
LABELS = torch.tensor([[[0, 0], [1, 255]]])
CROSS_ENTROPIES = -math.log(0.5 * 0.8) / 4, -math.log(0.6) / 4
DICE_LOSSES = 1 - (2 * 1.3 + 1) / (1.6 + 2 + 1), 1 - (2 * 0.6 + 1) / (0.95 + 1 + 1)


def test_against_a_direct_computation():
    loss = CrossEntropyWithDice(smooth=1)(LOGITS, LABELS)
    assert loss.item() == pytest.approx(sum(CROSS_ENTROPIES) + sum(DICE_LOSSES) / 2)


def test_weights_against_a_direct_computation():
    loss = CrossEntropyWithDice(0.5, 1, class_weight=[0, 3, 7], loss_weight=2)(LOGITS, LABELS)
    assert loss.item() == pytest.approx(2 * 3 * (CROSS_ENTROPIES[1] + 0.5 * DICE_LOSSES[1] / 2))


def test_without_dice_it_has_the_gradient_of_pytorchs_cross_entropy():
    logits, labels = torch.randn(2, 5, 6, 7, requires_grad=True), torch.randint(5, (2, 6, 7))
    ours = CrossEntropyWithDice(dice_weight=0)(logits, labels, ignore_index=3)
    theirs = F.cross_entropy(logits, labels, ignore_index=3, reduction="none").mean()
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits) for loss in (ours, theirs)))


def test_a_pixel_that_a_sampler_drops_is_as_if_ignored():
    loss, weight = CrossEntropyWithDice(), torch.tensor([[[1.0, 1], [0, 1]]])
    assert loss(LOGITS, LABELS, weight) == loss(LOGITS, LABELS.masked_fill(weight == 0, 255))


def test_a_crop_of_ignored_pixels_has_no_gradient():
    logits = LOGITS.clone().requires_grad_()
    loss = CrossEntropyWithDice()(logits, torch.full_like(LABELS, 255))
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()


@pytest.mark.parametrize(("dice_weight", "is_found"), [(0, False), (1, True)])
def test_a_thin_line_that_fills_less_than_half_of_its_cells_is_still_predicted(
    dice_weight, is_found
):
    labels = torch.zeros(1, 100, 100, dtype=torch.long)
    labels[..., :2] = 1
    cells = torch.zeros(1, 2, 1, 20, requires_grad=True)
    optimiser = torch.optim.Adam([cells], 0.1)
    for _ in range(200):
        optimiser.zero_grad()
        CrossEntropyWithDice(dice_weight)(F.interpolate(cells, 100), labels).backward()
        optimiser.step()
    assert cells.argmax(1).flatten().tolist() == [is_found] + [0] * 19


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(ConfigError, match="smooth=0"):
        CrossEntropyWithDice(smooth=0)
    with pytest.raises(ConfigError, match="out_channels=1"):
        CrossEntropyWithDice()(LOGITS[:, :1], LABELS)
