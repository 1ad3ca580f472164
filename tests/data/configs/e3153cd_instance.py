# Written by `mmscformer init`. Edit it freely.
_base_ = ['mmdet::_base_/models/mask-rcnn_r50_fpn.py', 'mmdet::_base_/default_runtime.py']
custom_imports = dict(imports=['mmscformer', 'mmscformer.det'])
runner_type = 'MMSCFormerRunner'
randomness = dict(seed=0)

# Pictures are fitted into `scale`: (long side, short side).
data_root = '/data/scenes'
classes = ['wedge', 'block', '円盤']
scale = (128, 90)

# Sized for one CPU.
model = dict(
    backbone=dict(_delete_=True, type='SCFormer', arch='xxs'),
    neck=dict(
        in_channels=[24, 48, 120, 192],
        out_channels=48,
        norm_cfg=dict(type='GN', num_groups=8),
    ),
    rpn_head=dict(
        in_channels=48,
        feat_channels=48,
        anchor_generator=dict(scales=[7.6, 10.7], ratios=[0.5, 1.0, 2.0]),
    ),
    roi_head=dict(
        bbox_roi_extractor=dict(type='Float32RoIExtractor', out_channels=48),
        bbox_head=dict(num_classes=len(classes), in_channels=48, fc_out_channels=256),
        mask_roi_extractor=dict(type='Float32RoIExtractor', out_channels=48),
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

# filter_empty_gt leaves pictures without objects out of training.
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
        holdout=dict(part='train', share=0.2, seed=0),
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations', with_bbox=True, with_mask=True),
            dict(type='Resize', scale=scale, keep_ratio=True),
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
        holdout=dict(part='val', share=0.2, seed=0),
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

# The learning rate is for training from scratch; lower it with --pretrained.
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=0.0015, weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),
    clip_grad=dict(max_norm=5.0),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=25),
    dict(type='CosineAnnealingLR', by_epoch=False),
]
train_cfg = dict(type='IterBasedTrainLoop', max_iters=500, val_interval=250)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
default_hooks = dict(
    checkpoint=dict(
        type='CheckpointHook',
        by_epoch=False,
        interval=250,
        max_keep_ckpts=2,
        save_best='coco/segm_mAP',
    ),
)
log_processor = dict(by_epoch=False)
