# The ImageNet recipe cut down to CIFAR-10 on a CPU: 64 pixels, milder crops, a batch of 64, and an
# EMA decay low enough for so few steps. See docs/results.md.
_base_ = ["../scformer_xxs_300e_in1k.py"]

data_root = "data/cifar10"
enlarge = dict(scale=64, backend="pillow", interpolation="bicubic")
train_dataloader = dict(
    batch_size=64,
    num_workers=0,
    pin_memory=False,
    dataset=dict(
        data_root=data_root,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="RandomResizedCrop", crop_ratio_range=(0.5, 1.0), **enlarge),
            dict(type="RandomFlip", prob=0.5),
            *_base_.erase_and_pack,
        ],
    ),
)
val_dataloader = dict(
    num_workers=0,
    dataset=dict(
        data_root=data_root,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="ResizeEdge", **enlarge),
            dict(type="PackInputs"),
        ],
    ),
)
test_dataloader = val_dataloader

optim_wrapper = dict(type="OptimWrapper")
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=50),
    dict(type="CosineAnnealingLR", convert_to_iter_based=True),
]
train_cfg = dict(max_epochs=6, val_interval=6)
custom_hooks = [dict(type="EMAHook", momentum=0.02, update_buffers=True, priority="ABOVE_NORMAL")]
auto_scale_lr = None
accumulate = 1
randomness = dict(seed=0)
