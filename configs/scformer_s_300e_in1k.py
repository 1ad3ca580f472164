_base_ = ["_base_/scformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="s", drop_path_rate=0.02),
    neck=dict(in_channels=320),
    head=dict(in_channels=320),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.2), dict(type="CutMix", alpha=1.0)]),
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.02))
