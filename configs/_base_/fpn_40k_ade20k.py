# Semantic FPN, 40,000 iterations, on ADE20K. A variant's config adds `arch` and the neck's input
# widths.
_base_ = [
    "mmseg::_base_/models/fpn_r50.py",
    "mmseg::_base_/datasets/ade20k.py",
    "mmseg::_base_/schedules/schedule_40k.py",
    "mmseg::_base_/default_runtime.py",
]
custom_imports = dict(imports=["mmscformer", "mmscformer.seg"])
runner_type = "MMSCFormerRunner"

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(
        _delete_=True,
        type="SCFormer",
        norm_cfg=dict(type="SyncBN"),
        # The paper starts from ImageNet weights: give those with --pretrained.
        init_cfg=dict(type="Pretrained", checkpoint="starter"),
    ),
    decode_head=dict(num_classes=150),
)

test_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(2048, 512), keep_ratio=True),
    dict(type="ResizeToMultiple", size_divisor=32),
    # Loaded last, so that predictions are scored against labels of the original size.
    dict(type="LoadAnnotations", reduce_zero_label=True),
    dict(type="PackSegInputs"),
]
# This dataset gives the same samples as mmseg's, but checks the files first.
train_dataloader = dict(dataset=dict(type="CheckedADE20KDataset"))
val_dataloader = dict(
    dataset=dict(type="CheckedADE20KDataset", test_mode=True, pipeline=test_pipeline)
)
test_dataloader = dict(
    dataset=dict(type="CheckedADE20KDataset", test_mode=True, pipeline=test_pipeline)
)

optimizer = dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=1e-4)
optim_wrapper = dict(optimizer=optimizer)
# Without an `end`, the decay follows train_cfg.max_iters.
param_scheduler = [dict(type="PolyLR", power=0.9, eta_min=0.0, by_epoch=False)]
# The recipe's total batch: 8 GPUs with 4 images each.
auto_scale_lr = dict(enable=False, base_batch_size=32)
# With this, training keeps base_batch_size on any number of devices, and at a lower batch_size.
default_batch_size = 4
