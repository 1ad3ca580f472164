# Written by `mmscformer init`. Edit it freely.
_base_ = ['mmdet::_base_/models/mask-rcnn_r50_fpn.py', 'mmdet::_base_/default_runtime.py']
custom_imports = dict(imports=['mmscformer', 'mmscformer.det'])
runner_type = 'MMSCFormerRunner'
randomness = dict(seed=0)

# Pictures are fitted into `scale`: (long side, short side). Training takes a `crop` of each.
data_root = '/data/scenes'
classes = ['wedge', 'block', '円盤']
scale = (128, 90)
crop = (128, 128)

# Sized for one CPU.
model = dict(
    backbone=dict(
        _delete_=True,
        type='SCFormer',
        arch='xxs',
        init_cfg=dict(type='Pretrained', checkpoint='starter'),
        norm_eval=True,
        frozen_stages=1,
    ),
    neck=dict(
        in_channels=[24, 48, 120, 192],
        out_channels=48,
        norm_cfg=dict(type='GN', num_groups=8),
        start_level=1,
        num_outs=4,
    ),
    rpn_head=dict(
        in_channels=48,
        feat_channels=48,
        anchor_generator=dict(scales=[3.8, 5.4], ratios=[0.5, 1.0, 2.0], strides=[8, 16, 32, 64]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(
            type='Float32RoIExtractor',
            out_channels=48,
            finest_scale=28,
            featmap_strides=[8, 16, 32],
        ),
        bbox_head=dict(
            num_classes=len(classes),
            in_channels=48,
            fc_out_channels=256,
            reg_class_agnostic=True,
        ),
        mask_roi_extractor=dict(
            type='Float32RoIExtractor',
            out_channels=48,
            finest_scale=28,
            featmap_strides=[8, 16, 32],
        ),
        mask_head=dict(
            num_classes=len(classes),
            in_channels=48,
            conv_out_channels=48,
            num_convs=2,
            norm_cfg=dict(type='GN', num_groups=8),
        ),
    ),
    train_cfg=dict(
        rpn_proposal=dict(nms_pre=600, max_per_img=300, nms=dict(split_thr=500)),
        rcnn=dict(sampler=dict(num=128)),
    ),
    test_cfg=dict(
        rpn=dict(nms_pre=1000, max_per_img=300, nms=dict(split_thr=500)),
        rcnn=dict(max_per_img=100),
    ),
)

# Pictures without objects train too, unless filter_empty_gt is set.
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        type='CheckedCocoDataset',
        data_root=data_root,
        ann_file='labels.json',
        data_prefix=dict(img='images'),
        metainfo=dict(classes=classes),
        holdout=dict(part='train', share=0.2, seed=0, copies_together=True),
        filter_cfg=dict(filter_empty_gt=False),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations', with_bbox=True, with_mask=True),
            dict(
                type='RandomResize',
                scale=scale,
                keep_ratio=True,
                ratio_range=(0.7, 1.3),
                resize_type='CentredResize',
            ),
            dict(type='CropWithObject', crop_size=crop, recompute_bbox=True),
            dict(type='FilterAnnotations', min_gt_bbox_wh=(1, 1)),
            dict(type='YOLOXHSVRandomAug', hue_delta=3),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackDetInputs'),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='CheckedCocoDataset',
        data_root=data_root,
        ann_file='labels.json',
        data_prefix=dict(img='images'),
        metainfo=dict(classes=classes),
        holdout=dict(part='val', share=0.2, seed=0, copies_together=True),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=scale, keep_ratio=True),
            dict(type='LoadAnnotations', with_bbox=True, with_mask=True),
            dict(type='PackDetInputs'),
        ],
        test_mode=True,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='CheckedCocoMetric', metric=['bbox', 'segm'], classwise=True)
test_evaluator = val_evaluator

# The backbone has learnt already, so it changes more slowly than the rest.
optim_wrapper = dict(
    type='BFloat16OptimWrapper',
    optimizer=dict(type='MuonWithAdamW', lr=0.003, weight_decay=0.05),
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        bias_decay_mult=0.0,
        custom_keys=dict(backbone=dict(lr_mult=0.1, decay_mult=0.0)),
    ),
    clip_grad=dict(max_norm=5.0),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=25),
    dict(type='HoldThenDecayLR', by_epoch=False),
]
train_cfg = dict(type='IterBasedTrainLoop', max_iters=500, val_interval=250)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
default_hooks = dict(
    logger=dict(type='LoggerHook', interval=25, log_metric_by_epoch=False),
    checkpoint=dict(
        type='CheckpointHook',
        by_epoch=False,
        interval=250,
        max_keep_ckpts=2,
        save_best='coco/segm_mAP',
    ),
)
log_processor = dict(by_epoch=False)
report = True
