_base_ = ["_base_/scformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="xs", drop_path_rate=0.0),
    neck=dict(in_channels=256),
    head=dict(in_channels=256),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.1), dict(type="CutMix", alpha=1.0)]),
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.015))
train_dataloader = dict(dataset=dict(pipeline=_base_.plain_pipeline))
