"""Estimates the memory that one device needs to train a config, without a GPU.

    python benchmarks/training_memory.py maskrcnn_scformer_l_1x_coco fpn_scformer_l_40k_ade20k

It adds up the tensors that one forward pass of the config's batch keeps for the backward pass, and
16 bytes for each parameter, its gradient and AdamW's two moments. The tensors are fake, so only
their shapes are computed. The images have the recipe's usual size. Temporary tensors, cuDNN's
workspace and the CUDA context are left out.
"""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
from mmengine.config import Config
from torch._subclasses import FakeTensorMode

import mmscformer
from mmscformer.inference.load_model import build_model
from mmscformer.inference.measure import count_parameters

SIZES = {"mmdet": (800, 1344), "mmseg": (512, 512), "mmpretrain": (224, 224)}
BOXES_PER_IMAGE = 512
MASKS_PER_IMAGE = 128
BYTES_PER_PARAMETER = 16


def stages_of(head: Any) -> list[Any]:
    return list(head) if isinstance(head, torch.nn.ModuleList) else [head]


def forward_for_training(model: Any, images: torch.Tensor) -> None:
    """Run the layers that a training step does, but not the losses that depend on labels."""
    count = len(images)
    if hasattr(model, "roi_head"):
        model.rpn_head(model.extract_feat(images))
        for head in stages_of(model.roi_head.bbox_head):
            head(images.new_empty(count * BOXES_PER_IMAGE, 256, 7, 7))
        for head in stages_of(model.roi_head.mask_head):
            head(images.new_empty(count * MASKS_PER_IMAGE, 256, 14, 14))
    elif hasattr(model, "decode_head"):
        features = model.extract_feat(images)
        for head in filter(None, (model.decode_head, getattr(model, "auxiliary_head", None))):
            F.interpolate(head(features), images.shape[2:], mode="bilinear").log_softmax(1)
    elif hasattr(model, "bbox_head"):
        model(images)
    else:
        model.backbone(images)


def training_gibibytes(cfg: Config) -> float:
    model = build_model(cfg).train()
    storages = {}

    def keep(tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.nn.Parameter):
            storage = tensor.untyped_storage()
            storages[id(storage)] = storage

    is_mixed = "Amp" in cfg.optim_wrapper.get("type", "")
    shape = (cfg.train_dataloader.batch_size, 3, *SIZES[cfg.default_scope])
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        torch.autocast("cpu", enabled=is_mixed),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None),
    ):
        forward_for_training(model, torch.empty(shape))
    activations = sum(storage.nbytes() for storage in storages.values())
    return (activations + BYTES_PER_PARAMETER * count_parameters(model)) / 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="+")
    for name in parser.parse_args().configs:
        plain = training_gibibytes(mmscformer.load_config(name))
        saving = training_gibibytes(mmscformer.load_config(name, {"model.backbone.with_cp": True}))
        print(f"{name}: {plain:.1f} GiB, or {saving:.1f} with with_cp", flush=True)


if __name__ == "__main__":
    main()
