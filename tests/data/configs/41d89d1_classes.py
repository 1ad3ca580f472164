# Written by `mmscformer init`. Edit it freely.
_base_ = ['mmpretrain::_base_/models/resnet18.py', 'mmpretrain::_base_/default_runtime.py']
custom_imports = dict(imports=['mmscformer', 'mmscformer.cls'])
runner_type = 'MMSCFormerRunner'
randomness = dict(seed=0)

# Pictures are resized to `scale`: (width, height).
data_root = '/data/scenes/data'
classes = ['green', 'red', '青 \x7b\x7bx}}']
scale = (96, 96)

# Sized for one CPU.
model = dict(
    data_preprocessor=dict(
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        to_rgb=True,
    ),
    backbone=dict(
        _delete_=True,
        type='SCFormer',
        arch='xxs',
        out_indices=(3,),
        init_cfg=dict(type='Pretrained', checkpoint='starter'),
        norm_eval=True,
        frozen_stages=1,
    ),
    head=dict(
        num_classes=len(classes),
        in_channels=192,
        loss=dict(_delete_=True, type='LabelSmoothLoss', label_smooth_val=0.1, mode='original'),
        topk=(1,),
    ),
)

# A picture's label is the name of its folder.
train_dataloader = dict(
    batch_size=3,
    num_workers=0,
    sampler=dict(type='InfiniteSampler'),
    dataset=dict(
        type='CheckedClassFolders',
        data_root=data_root,
        data_prefix='train',
        metainfo=dict(classes=classes),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(
                type='RandomResizedCrop',
                scale=scale[::-1],
                crop_ratio_range=(0.6, 1.0),
                aspect_ratio_range=(0.8, 1.25),
                backend='pillow',
                interpolation='bicubic',
            ),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackInputs'),
        ],
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        type='CheckedClassFolders',
        data_root=data_root,
        data_prefix='val',
        metainfo=dict(classes=classes),
        pipeline=[
            dict(type='LoadImageFromFile'),
            dict(type='Resize', scale=scale, backend='pillow', interpolation='bicubic'),
            dict(type='PackInputs'),
        ],
        test_mode=True,
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type='Accuracy', topk=(1,))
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
        save_best='accuracy/top1',
    ),
)
log_processor = dict(by_epoch=False)
report = True
