# Cascade Mask R-CNN, 3x schedule with multi-scale training, on COCO. The box heads are those that
# backbone papers use: four convs and one linear layer, with a GIoU loss.
_base_ = ["maskrcnn_3x_coco.py"]

# For each stage: the IoU from which a proposal is positive, and the stds of its box targets.
cascade_stages = [
    (0.5, [0.1, 0.1, 0.2, 0.2]),
    (0.6, [0.05, 0.05, 0.1, 0.1]),
    (0.7, [0.033, 0.033, 0.067, 0.067]),
]
model = dict(
    type="CascadeRCNN",
    rpn_head=dict(loss_bbox=dict(type="SmoothL1Loss", beta=1 / 9)),
    roi_head=dict(
        type="CascadeRoIHead",
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head=[
            dict(
                type="Shared4Conv1FCBBoxHead",
                num_classes=80,
                norm_cfg=dict(type="SyncBN"),
                bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=stds),
                reg_decoded_bbox=True,
                loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
            )
            for _, stds in cascade_stages
        ],
    ),
    train_cfg=dict(
        rpn=dict(allowed_border=0),
        rpn_proposal=dict(max_per_img=2000),
        rcnn=[
            dict(
                assigner=dict(
                    type="MaxIoUAssigner",
                    pos_iou_thr=iou,
                    neg_iou_thr=iou,
                    min_pos_iou=iou,
                    match_low_quality=False,
                ),
                sampler=dict(type="RandomSampler", num=512, pos_fraction=0.25),
                mask_size=28,
                pos_weight=-1,
            )
            for iou, _ in cascade_stages
        ],
    ),
)
