# SCFormer-XXS with a Mask R-CNN narrow enough to train from scratch on a CPU in minutes.
# A config adds its data, classes and schedule length.
_base_ = ["../maskrcnn_scformer_xxs_1x_coco.py"]

group_norm = dict(type="GN", num_groups=8)
by_level = dict(split_thr=500)  # NMS per level keeps the same boxes, and is faster.
model = dict(
    backbone=dict(init_cfg=None),
    neck=dict(out_channels=48, norm_cfg=group_norm),
    rpn_head=dict(in_channels=48, feat_channels=48),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=48),
        bbox_head=dict(in_channels=48, fc_out_channels=256),
        mask_roi_extractor=dict(out_channels=48),
        mask_head=dict(in_channels=48, conv_out_channels=48, num_convs=2, norm_cfg=group_norm),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=600, max_per_img=300, nms=by_level),
        rcnn=dict(sampler=dict(num=128)),
    ),
    test_cfg=dict(rpn=dict(max_per_img=300, nms=by_level)),
)

optim_wrapper = dict(optimizer=dict(lr=1e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=30),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
auto_scale_lr = None
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=1000))
log_processor = dict(by_epoch=False)
