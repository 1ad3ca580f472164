"""Trains the starter heads on the frozen SCFormer-S starter, from the output of scenes.py.

    python tools/starter_heads/pretrain.py scenes scformer_s_heads.pth

It continues an interrupted run. The layers whose outputs depend on the anchors or the classes are
not saved. Give the result to laterals.py. With --from-starter, it adapts the starter heads to new
weights of S, whose lateral convs laterals.py must have refitted first.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import mmscformer
from mmscformer.checkpoint.writing import save_weights
from mmscformer.engine.config import write_config

WIDTH = 64
LEFT_OUT = ("backbone.", "rpn_head.rpn_cls.", "rpn_head.rpn_reg.", "roi_head.bbox_head.fc_cls.")


def model_settings(num_classes: int) -> dict[str, Any]:
    norm = dict(type="GN", num_groups=8)
    # Each RoI is then pooled from the level that `init` uses for it where there is no stride 4.
    extractor = dict(type="Float32RoIExtractor", out_channels=WIDTH, finest_scale=14)
    return dict(
        backbone=dict(
            _delete_=True,
            type="SCFormer",
            arch="s",
            init_cfg=dict(type="Pretrained", checkpoint="starter"),
            frozen_stages=4,
        ),
        neck=dict(in_channels=[40, 80, 200, 320], out_channels=WIDTH, norm_cfg=norm),
        rpn_head=dict(in_channels=WIDTH, feat_channels=WIDTH, anchor_generator=dict(scales=[3.5])),
        roi_head=dict(
            bbox_roi_extractor=extractor,
            bbox_head=dict(
                num_classes=num_classes,
                in_channels=WIDTH,
                fc_out_channels=256,
                reg_class_agnostic=True,
                # With thousands of classes, their loss would outweigh that of the boxes.
                loss_bbox=dict(loss_weight=2.0),
            ),
            mask_roi_extractor=extractor,
            mask_head=dict(
                class_agnostic=True,
                in_channels=WIDTH,
                conv_out_channels=WIDTH,
                num_convs=2,
                norm_cfg=norm,
            ),
        ),
        train_cfg=dict(
            rpn_proposal=dict(nms_pre=300, max_per_img=200, nms=dict(split_thr=500)),
            rcnn=dict(sampler=dict(num=80, pos_fraction=0.3)),
        ),
    )


def settings(scenes: Path, steps: int) -> dict[str, Any]:
    categories = json.loads((scenes / "annotations.json").read_text())["categories"]
    dataset = dict(
        type="CocoDataset",
        data_root=str(scenes.resolve()),
        ann_file="annotations.json",
        data_prefix=dict(img="images"),
        metainfo=dict(classes=[category["name"] for category in categories]),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations", with_mask=True),
            dict(type="YOLOXHSVRandomAug"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
    )
    return dict(
        _base_=["mmdet::_base_/models/mask-rcnn_r50_fpn.py", "mmdet::_base_/default_runtime.py"],
        custom_imports=dict(imports=["mmscformer", "mmscformer.det"]),
        runner_type="MMSCFormerRunner",
        randomness=dict(seed=0),
        model=model_settings(len(categories)),
        train_dataloader=dict(batch_size=4, sampler=dict(type="InfiniteSampler"), dataset=dataset),
        optim_wrapper=dict(
            type="BFloat16OptimWrapper",
            optimizer=dict(type="MuonWithAdamW", lr=3e-3, weight_decay=0.05, period=2),
            paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
            clip_grad=dict(max_norm=5.0),
        ),
        param_scheduler=[
            dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=100),
            dict(type="HoldThenDecayLR", by_epoch=False),
        ],
        train_cfg=dict(type="IterBasedTrainLoop", max_iters=steps),
        default_hooks=dict(checkpoint=dict(by_epoch=False, interval=500, max_keep_ckpts=1)),
        log_processor=dict(by_epoch=False),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=7000)
    parser.add_argument(
        "--from-starter", action="store_true", help="start from the starter heads, not at random"
    )
    args = parser.parse_args()
    config, work_dir = args.output.with_suffix(".py"), args.output.with_suffix("")
    recipe = settings(args.scenes, args.steps)
    if args.from_starter:
        recipe["heads_from"] = "starter"
    write_config(config, {"The starter heads' recipe.": recipe})
    runner = mmscformer.train(config, work_dir=work_dir, resume=work_dir.exists())
    state = runner.bare_model.state_dict()
    heads = {key: tensor for key, tensor in state.items() if not key.startswith(LEFT_OUT)}
    save_weights(heads, args.output, True)


if __name__ == "__main__":
    main()
