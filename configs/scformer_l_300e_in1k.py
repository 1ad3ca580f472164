_base_ = ["_base_/scformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="l", drop_path_rate=0.2),
    neck=dict(in_channels=512),
    head=dict(in_channels=512),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.8), dict(type="CutMix", alpha=1.0)]),
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.05))
