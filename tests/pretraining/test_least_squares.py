import torch
from sklearn.linear_model import Ridge

from mmscformer.pretraining import least_squares
from mmscformer.pretraining.least_squares import best_addition, best_summary, patches_at, regress


def test_regression_is_ridge_on_standardised_channels():
    features = torch.randn(200, 5) @ torch.randn(5, 5) * torch.tensor([1, 10, 0.1, 3, 1]) + 7
    targets = torch.randn(200, 3) + features[:, :3]
    weight, bias = regress(features, targets)
    standardised = (features - features.mean(0)) / features.std(0, correction=0)
    ridge = Ridge(least_squares.NOISE * 200).fit(standardised, targets)
    expected = torch.from_numpy(ridge.predict(standardised)).float()
    torch.testing.assert_close(features @ weight + bias, expected, atol=0.01, rtol=0.01)


def test_the_summary_keeps_what_the_targets_need_and_not_what_varies_most():
    features = torch.randn(5000, 4) * torch.tensor([100, 1, 100, 0.1])
    targets = features[:, [1, 3]] * torch.tensor([1, 30])
    summary = features @ best_summary(features, targets, 1)
    assert torch.corrcoef(torch.stack([summary[:, 0], features[:, 3]]))[0, 1].abs() > 0.99
    assert abs(summary.std() - 1) < 0.05


def test_a_branch_writes_over_the_channel_that_is_not_needed():
    stream, features = torch.randn(5000, 2), torch.randn(5000, 1)
    targets = torch.cat([stream[:, :1], features], 1)
    summed = stream + features @ best_addition(stream, features, targets)
    weight, bias = regress(summed, targets)
    assert (summed @ weight + bias - targets).square().mean() < 0.03


def test_patches_are_what_a_padded_conv_reads():
    feature_map, conv = torch.randn(2, 3, 8, 6), torch.nn.Conv2d(3, 4, 3, 2, 1, bias=False)
    patches = patches_at(feature_map, torch.arange(2 * 4 * 3), stride=2).flatten(1)
    expected = conv(feature_map).permute(0, 2, 3, 1).flatten(0, 2)
    torch.testing.assert_close(patches @ conv.weight.flatten(1).T, expected)
