# Written by `mmscformer init`. Edit it freely.
_base_ = ['mmseg::_base_/models/fpn_r50.py', 'mmseg::_base_/default_runtime.py']
custom_imports = dict(imports=['mmscformer', 'mmscformer.seg'])
runner_type = 'MMSCFormerRunner'
randomness = dict(seed=0)

# Pictures are fitted into `scale`: (long side, short side), then cropped.
data_root = '/data/scenes'
classes = ['a', 'b', 'c', 'd']
scale = (128, 90)
crop = (64, 64)

# Sized for one CPU.
model = dict(
    pretrained=None,
    data_preprocessor=dict(size=crop),
    backbone=dict(_delete_=True, type='SCFormer', arch='xxs'),
    neck=dict(in_channels=[24, 48, 120, 192], out_channels=64),
    decode_head=dict(num_classes=len(classes), in_channels=[64, 64, 64, 64], channels=64),
)

# In the masks, 255 means 'ignore' unless `values` lists it.
train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        type='CheckedSegDataset',
        data_root=data_root,
        data_prefix=dict(img_path='images', seg_map_path='masks'),
        metainfo=dict(classes=classes),
        holdout=dict(part='train', share=0.2, seed=0),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations'),
            dict(type='RandomResize', scale=scale, ratio_range=(0.75, 1.5), keep_ratio=True),
            dict(type='RandomCrop', crop_size=crop, cat_max_ratio=0.99),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackSegInputs'),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='CheckedSegDataset',
        data_root=data_root,
        data_prefix=dict(img_path='images', seg_map_path='masks'),
        metainfo=dict(classes=classes),
        holdout=dict(part='val', share=0.2, seed=0),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=scale, keep_ratio=True),
            dict(type='LoadAnnotations'),
            dict(type='PackSegInputs'),
        ],
        test_mode=True,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='IoUMetric', iou_metrics=['mIoU'])
test_evaluator = val_evaluator

# The learning rate is for training from scratch; lower it with --pretrained.
optim_wrapper = dict(
    type='OptimWrapper',
    optimizer=dict(type='AdamW', lr=0.002, weight_decay=0.05),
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
        save_best='mIoU',
    ),
)
log_processor = dict(by_epoch=False)
