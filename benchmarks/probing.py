"""Loads the models and images of the probes, and parses their common arguments.

A model is ARCH=WEIGHTS for SCFormer, such as l=starter, l=start.pth or l=random. Any other name is
a timm model. A loaded model takes (B, 3, H, W) RGB values from 0 to 1.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
from torch import Tensor

import mmscformer.timm_models  # noqa: F401
from mmscformer.backbones.registered import SCFormer
from mmscformer.backbones.scformer import SCFORMER_VARIANTS
from mmscformer.checkpoint.initial_weights import InitialWeights
from mmscformer.checkpoint.load_timm import Normalised, load_timm_model
from mmscformer.checkpoint.loading import load_backbone
from mmscformer.data.images import read_image
from mmscformer.pretraining.distiller import MEAN, STD

BATCH_SIZE = 25


def probe_parser(description: str | None, root_help: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("root", type=Path, help=root_help)
    parser.add_argument("models", nargs="+", help="ARCH=WEIGHTS for SCFormer, or a timm model")
    parser.add_argument("--device", default="cpu")
    return parser


def load_features(name: str, device: str = "cpu") -> Normalised:
    """Return a model whose last three outputs are the feature maps at strides 8, 16 and 32."""
    arch, _, weights = name.partition("=")
    if arch not in SCFORMER_VARIANTS:
        return Normalised.from_timm(load_timm_model(name, features_only=True)).to(device)
    torch.manual_seed(0)
    backbone = SCFormer(arch).eval()
    if weights != "random":
        load_backbone(backbone, weights)
    return Normalised(backbone, MEAN, STD).to(device)


def load_classifier(name: str, device: str = "cpu") -> Normalised:
    """Return a model whose output is its own classifier's (B, classes) logits."""
    arch, _, weights = name.partition("=")
    if arch not in SCFORMER_VARIANTS:
        return Normalised.from_timm(load_timm_model(name)).to(device)
    model = timm.create_model(f"scformer_{arch}").eval()
    state = InitialWeights.parse(weights).read(model.backbone.arch_record).state
    if "head.fc.weight" not in state:
        raise SystemExit(f"{name} has no classifier.")
    model.load_state_dict({key: state[key] for key in model.state_dict()})
    return Normalised(model, MEAN, STD).to(device)


def read_batch(paths: Sequence[Path], device: torch.device, size: int | None = None) -> Tensor:
    """Return (B, 3, H, W) RGB values from 0 to 1. ``size`` stretches each image to a square."""
    images = [read_image(path) for path in paths]
    if size:
        images = [cv2.resize(x, (size, size), interpolation=cv2.INTER_CUBIC) for x in images]
    bgr = torch.from_numpy(np.stack(images)).to(device)
    return bgr.flip(3).permute(0, 3, 1, 2) / 255


def in_batches(paths: Sequence[Path]) -> list[Sequence[Path]]:
    return [paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE)]
