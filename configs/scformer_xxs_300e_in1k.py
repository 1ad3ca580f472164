_base_ = ["_base_/scformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="xxs", drop_path_rate=0.0),
    neck=dict(in_channels=192),
    head=dict(in_channels=192),
)
optim_wrapper = dict(optimizer=dict(weight_decay=0.01))
train_dataloader = dict(dataset=dict(pipeline=_base_.plain_pipeline))
