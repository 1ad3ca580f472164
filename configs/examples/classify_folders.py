# Fine-tunes SCFormer-S on <data root>/train/<class>/ and val/<class>/, on one device:
#   mmscformer train classify_folders.py --data-root DIR --pretrained starter
_base_ = ["../scformer_s_300e_in1k.py"]
pretraining = False

size = 160
scaling = dict(scale=size, backend="pillow", interpolation="bicubic")
model = dict(train_cfg=None)  # The run is too short to benefit from Mixup.
train_dataloader = dict(
    batch_size=16,
    num_workers=0,
    pin_memory=False,
    sampler=dict(type="DefaultSampler"),
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="RandomResizedCrop", crop_ratio_range=(0.5, 1.0), **scaling),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackInputs"),
        ]
    ),
)
val_dataloader = dict(
    batch_size=16,
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="ResizeEdge", **scaling),
            dict(type="CenterCrop", crop_size=size),
            dict(type="PackInputs"),
        ]
    ),
)
test_dataloader = val_dataloader

optim_wrapper = dict(
    _delete_=True,
    type="OptimWrapper",
    optimizer=dict(type="AdamW", lr=3e-3),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
param_scheduler = [dict(type="CosineAnnealingLR", convert_to_iter_based=True)]
train_cfg = dict(max_epochs=10, val_interval=5)
default_hooks = dict(checkpoint=dict(interval=5, save_best="accuracy/top1"))
custom_hooks = []
auto_scale_lr = None
accumulate = 1
