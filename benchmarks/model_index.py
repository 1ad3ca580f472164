"""Writes model-index.yml, counting each bundled config's parameters, MACs and memory.

python benchmarks/model_index.py model-index.yml
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import yaml
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope
from training_memory import stages_of, training_gibibytes

import mmscformer
from mmscformer.engine.config import bundled_configs
from mmscformer.inference.measure import count_macs, count_parameters

HEADER = """\
# Written by benchmarks/model_index.py. There are no Results or Weights: no model has been trained.
# FLOPs are multiply-accumulates, as across OpenMMLab, with the attention products counted.
# The R-CNNs' are for 1,000 proposals and 100 masks.
# Training memory is in GiB for each device, as benchmarks/training_memory.py estimates it.
"""
COLLECTIONS = {
    "SCFormer": (
        "SCFormer: Spatial Coordination for Efficient and Robust Vision Transformers",
        "https://openreview.net/forum?id=QRmpkVsvqS",
    ),
    "IFormer": ("Inception Transformer", "https://arxiv.org/abs/2205.12956"),
}
SIZES = {"fpn": (512, 512), "upernet": (512, 2048)}
SIZES |= dict.fromkeys(["maskrcnn", "retinanet", "cascade"], (800, 1280))


def run_once(model: Any, images: torch.Tensor) -> None:
    if hasattr(model, "roi_head"):
        model.rpn_head(model.extract_feat(images))
        for head in stages_of(model.roi_head.bbox_head):
            head(images.new_empty(1000, 256, 7, 7))
        for head in stages_of(model.roi_head.mask_head):
            head(images.new_empty(100, 256, 14, 14))
    elif hasattr(model, "infrared_stem"):
        model.backbone(images)
    else:
        model(images)


def describe(name: str) -> dict[str, Any]:
    cfg = mmscformer.load_config(name)
    size = SIZES.get(name.partition("_")[0], (224, 224))
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        model = revert_sync_batchnorm(MODELS.build(cfg.model)).eval().to("meta")
    macs = count_macs(lambda: run_once(model, torch.empty(1, 3, *size, device="meta")))
    return {
        "Name": name,
        "In Collection": cfg.model.backbone.type,
        "Config": f"configs/{name}.py",
        "Metadata": {
            "Parameters": count_parameters(model),
            "FLOPs": macs,
            "Training Memory (GB)": round(training_gibibytes(cfg), 1),
            "Input Size": f"{size[0]}x{size[1]}",
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    index = {
        "Collections": [
            {"Name": name, "Paper": {"Title": title, "URL": url}, "README": "docs/backbone.md"}
            for name, (title, url) in COLLECTIONS.items()
        ],
        "Models": [describe(name) for name in bundled_configs()],
    }
    parser.parse_args().output.write_text(HEADER + yaml.safe_dump(index, sort_keys=False))


if __name__ == "__main__":
    main()
