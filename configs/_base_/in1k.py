# ImageNet-1K, or any class folders, at 224 pixels for 300 epochs. This is the base of SCFormer's
# and iFormer's recipes. `train` sizes the head for the folders that it finds.
_base_ = ["mmpretrain::_base_/default_runtime.py"]
custom_imports = dict(imports=["mmscformer", "mmscformer.cls"])
runner_type = "MMSCFormerRunner"
pretraining = True

model = dict(
    type="ImageClassifier",
    data_preprocessor=dict(
        num_classes=1000, mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], to_rgb=True
    ),
    backbone=dict(out_indices=(3,), out_norm=False),
    neck=dict(type="PooledLayerNorm"),
    head=dict(
        type="LinearClsHead",
        num_classes=1000,
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, mode="original"),
    ),
)

crop_and_flip = [
    dict(type="LoadImageFromFile"),
    dict(type="RandomResizedCrop", scale=224, backend="pillow", interpolation="bicubic"),
    dict(type="RandomFlip", prob=0.5, direction="horizontal"),
]
erase_and_pack = [
    dict(
        type="RandomErasing",
        erase_prob=0.25,
        mode="rand",
        max_area_ratio=1 / 3,
        fill_color=[103.53, 116.28, 123.675],
        fill_std=[57.375, 57.12, 58.395],
    ),
    dict(type="PackInputs"),
]
# Our choice: "auto augment" is DeiT's RandAugment.
rand_augment = dict(
    type="RandAugment",
    policies="timm_increasing",
    num_policies=2,
    total_level=10,
    magnitude_level=9,
    magnitude_std=0.5,
    hparams=dict(pad_val=[104, 116, 124], interpolation="bicubic"),
)
plain_pipeline = [*crop_and_flip, *erase_and_pack]

data_root = "data/imagenet"
train_dataloader = dict(
    batch_size=128,
    num_workers=8,
    pin_memory=True,
    drop_last=True,
    sampler=dict(type="RepeatAugSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="CheckedClassFolders",
        data_root=data_root,
        data_prefix="train",
        pipeline=[*crop_and_flip, rand_augment, *erase_and_pack],
    ),
)
val_dataloader = dict(
    batch_size=128,
    num_workers=8,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="CheckedClassFolders",
        data_root=data_root,
        data_prefix="val",
        pipeline=[
            dict(type="LoadImageFromFile"),
            # 224 / 0.9, rounded down.
            dict(type="ResizeEdge", scale=248, backend="pillow", interpolation="bicubic"),
            dict(type="CenterCrop", crop_size=224),
            dict(type="PackInputs"),
        ],
    ),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="Accuracy", topk=(1, 5))
test_evaluator = val_evaluator

optim_wrapper = dict(
    type="AmpOptimWrapper",
    optimizer=dict(type="AdamW"),
    # Our choice: no weight decay on norms, biases, temperatures and the like.
    paramwise_cfg=dict(
        norm_decay_mult=0.0,
        bias_decay_mult=0.0,
        custom_keys=dict(
            temperature=dict(decay_mult=0.0),
            pos_embed=dict(decay_mult=0.0),
            layer_scale=dict(decay_mult=0.0),
        ),
    ),
)
# Without an `end`, the cosine follows train_cfg.max_epochs.
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-3, end=5, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", convert_to_iter_based=True),
]
train_cfg = dict(by_epoch=True, max_epochs=300, val_interval=1)
val_cfg = dict()
test_cfg = dict()
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
# Accumulate gradients to reach the recipe's total batch on fewer GPUs.
accumulate = "auto"
