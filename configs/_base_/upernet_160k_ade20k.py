# UperNet, 160,000 iterations, on ADE20K. A variant's config adds its backbone and the heads' input
# widths. `test --tta` averages six scales, 0.5 to 1.75, each also flipped.
_base_ = [
    "mmseg::_base_/models/upernet_r50.py",
    "mmseg::_base_/datasets/ade20k.py",
    "mmseg::_base_/schedules/schedule_160k.py",
    "mmseg::_base_/default_runtime.py",
]
custom_imports = dict(imports=["mmscformer", "mmscformer.seg"])
runner_type = "MMSCFormerRunner"

model = dict(
    pretrained=None,
    data_preprocessor=dict(size=(512, 512)),
    backbone=dict(
        _delete_=True,
        norm_cfg=dict(type="SyncBN"),
        drop_path_rate=0.3,  # Our choice: the paper gives none.
        # The paper starts from ImageNet weights: give those with --pretrained.
        init_cfg=dict(type="Pretrained", checkpoint="starter"),
    ),
    decode_head=dict(num_classes=150),
    auxiliary_head=dict(num_classes=150),
)

train_dataloader = dict(batch_size=2, dataset=dict(type="CheckedADE20KDataset"))
val_dataloader = dict(dataset=dict(type="CheckedADE20KDataset", test_mode=True))
test_dataloader = val_dataloader

optimizer = dict(_delete_=True, type="AdamW", lr=6e-5, weight_decay=0.01)
optim_wrapper = dict(
    optimizer=optimizer,
    paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys=dict(pos_embed=dict(decay_mult=0.0))),
)
# Without an `end`, the decay follows train_cfg.max_iters.
param_scheduler = [
    dict(type="LinearLR", start_factor=1e-6, by_epoch=False, end=1500),
    dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False),
]
# The recipe's total batch: 8 GPUs with 2 images each.
auto_scale_lr = dict(enable=False, base_batch_size=16)
# With this, training keeps base_batch_size on any number of devices, and at a lower batch_size.
default_batch_size = 2
