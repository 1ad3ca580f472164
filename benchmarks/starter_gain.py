"""Compares the starter weights with --no-pretrained, on the paper's dense SCFormer-XXS configs.

    python benchmarks/starter_gain.py coco data/coco --seeds 0 1 2
    python benchmarks/starter_gain.py ade20k data/ade/ADEChallengeData2016 --seeds 0 1 2

The images, heads and batch are cut down so that a run on a small sample takes minutes on a CPU.
Both runs get the same steps, and the recipe's optimiser and learning rate.
"""

import argparse
import tempfile
from statistics import median

import mmscformer

WIDTH = 64
COMMON = {
    "model.neck.out_channels": WIDTH,
    "train_dataloader.num_workers": 0,
    "val_dataloader.num_workers": 0,
    "log_level": "ERROR",
}
COCO = {
    "train_dataloader.batch_size": 2,
    "train_dataloader.dataset.pipeline.2.scale": (320, 192),
    "val_dataloader.dataset.pipeline.1.scale": (320, 192),
    "train_cfg.val_interval": 12,
    "default_hooks.checkpoint.interval": 12,
    "param_scheduler.0.end": 50,
    "model.rpn_head": dict(in_channels=WIDTH, feat_channels=WIDTH),
    "model.roi_head.bbox_roi_extractor.out_channels": WIDTH,
    "model.roi_head.bbox_head": dict(in_channels=WIDTH, fc_out_channels=256),
    "model.roi_head.mask_roi_extractor.out_channels": WIDTH,
    "model.roi_head.mask_head": dict(in_channels=WIDTH, conv_out_channels=WIDTH, num_convs=1),
    "model.train_cfg.rpn_proposal": dict(nms_pre=300, max_per_img=200),
    "model.train_cfg.rcnn.sampler.num": 48,
    "model.test_cfg.rpn": dict(nms_pre=300, max_per_img=200),
    "model.test_cfg.rcnn.max_per_img": 20,
}
ADE20K = {
    "train_dataloader.batch_size": 4,
    "train_dataloader.dataset.pipeline.2.scale": (512, 128),
    "train_dataloader.dataset.pipeline.3.crop_size": (128, 128),
    "val_dataloader.dataset.pipeline.1.scale": (512, 128),
    "train_cfg": dict(max_iters=150, val_interval=150),
    "model.data_preprocessor.size": (128, 128),
    "model.decode_head": dict(in_channels=[WIDTH] * 4, channels=WIDTH),
}
JOBS = {
    "coco": ("maskrcnn_scformer_xxs_1x_coco", COCO, ("coco/bbox_mAP_50", "coco/segm_mAP_50")),
    "ade20k": ("fpn_scformer_xxs_40k_ade20k", ADE20K, ("mIoU", "aAcc")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=JOBS)
    parser.add_argument("data_root")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    config, options, metrics = JOBS[args.dataset]
    for title, pretrained in (("default", None), ("--no-pretrained", False)):
        results = []
        for seed in args.seeds:
            with tempfile.TemporaryDirectory() as folder:
                runner = mmscformer.train(
                    config,
                    work_dir=folder,
                    data_root=args.data_root,
                    pretrained=pretrained,
                    cfg_options=COMMON | options | {"randomness.seed": seed},
                )
            results.append(runner.train_loop.metrics)
        for metric in metrics:
            # The metric is missing if nothing was detected.
            scores = [float(result.get(metric, 0)) for result in results]
            print(
                f"{title}, {runner.iter} steps, {metric}: {median(scores):g} {scores}", flush=True
            )


if __name__ == "__main__":
    main()
