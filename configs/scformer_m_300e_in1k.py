_base_ = ["_base_/scformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="m", drop_path_rate=0.05),
    neck=dict(in_channels=384),
    head=dict(in_channels=384),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.5), dict(type="CutMix", alpha=1.0)]),
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.025))
