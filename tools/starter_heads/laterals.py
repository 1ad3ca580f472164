"""Gives every variant lateral convs of its own, in front of the heads that pretrain.py made for S.

    python tools/starter_heads/laterals.py scformer_s_heads.pth rcnn.pth --images photos

Each is a least-squares fit, from that variant's feature map to what S's lateral conv gives on the
same images. When a variant gets new starter weights, run it again with --variants. If S's have
changed since pretrain.py ran, give the earlier ones as --reference. With that, `--variants s`
refits S's own.
"""

import argparse
import random
from pathlib import Path

import torch
from torch import Tensor

from mmscformer.backbones.registered import SCFormer
from mmscformer.backbones.scformer import SCFORMER_VARIANTS, STRIDES
from mmscformer.checkpoint.load_timm import Normalised
from mmscformer.checkpoint.loading import load_backbone
from mmscformer.checkpoint.reading import Checkpoint
from mmscformer.checkpoint.writing import save_weights
from mmscformer.pretraining.crops import UnlabelledCrops
from mmscformer.pretraining.distiller import MEAN, STD
from mmscformer.pretraining.least_squares import as_rows, with_noise

REFERENCE = "s"
OTHERS = [variant for variant in SCFORMER_VARIANTS if variant != REFERENCE]
CROP_SIZE = 256
BATCH_SIZE = 8
LATERAL_KEYS = [f"neck.lateral_convs.{level}.conv.weight" for level in range(len(STRIDES))]


def random_crops(images: list[str], count: int) -> Tensor:
    """Return (count, 3, H, W) RGB values from 0 to 1."""
    random.seed(0)
    dataset = UnlabelledCrops(images, CROP_SIZE)
    indices = random.choices(range(len(dataset)), k=count)
    return torch.stack([dataset[index]["inputs"] for index in indices]) / 255


def sampled_features(variant: str, crops: Tensor, weights: str = "starter") -> list[Tensor]:
    """Return each feature map as (pixels, C), at pixels that are the same for every variant."""
    network = SCFormer(variant)
    load_backbone(network, weights)
    backbone = Normalised(network.eval(), MEAN, STD)
    levels: list[list[Tensor]] = [[] for _ in STRIDES]
    for batch in crops.split(BATCH_SIZE):
        for rows, feature_map, stride in zip(levels, backbone(batch), STRIDES, strict=True):
            step = max(1, 16 // stride)  # Neighbouring pixels would add little but memory.
            rows.append(as_rows(feature_map[:, :, ::step, ::step]))
    return [torch.cat(rows) for rows in levels]


def fit_conv(features: Tensor, targets: Tensor) -> Tensor:
    """Return the weight of the 1x1 conv, without a bias, whose outputs are nearest the targets."""
    gram = with_noise(features.T @ features)
    weight = torch.linalg.solve(gram.double(), (features.T @ targets).double())
    return weight.T.float()[:, :, None, None].contiguous()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--images", nargs="+", required=True, help="folders of photos")
    parser.add_argument("--crops", type=int, default=256)
    parser.add_argument("--variants", nargs="+", choices=SCFORMER_VARIANTS, default=OTHERS)
    parser.add_argument(
        "--reference", default="starter", help="the weights of S that the heads were trained on"
    )
    args = parser.parse_args()
    state = dict(Checkpoint.read(args.heads).state)
    for key in state.keys() & LATERAL_KEYS:
        state[f"{REFERENCE}.{key}"] = state.pop(key)
    crops = random_crops(args.images, args.crops)
    targets = {}
    reference_features = sampled_features(REFERENCE, crops, args.reference)
    for key, features in zip(LATERAL_KEYS, reference_features, strict=True):
        targets[key] = features @ state[f"{REFERENCE}.{key}"].float().flatten(1).T
    for variant in args.variants:
        for key, features in zip(LATERAL_KEYS, sampled_features(variant, crops), strict=True):
            state[f"{variant}.{key}"] = fit_conv(features, targets[key])
    save_weights(state, args.output, True)


if __name__ == "__main__":
    main()
