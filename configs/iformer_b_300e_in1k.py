_base_ = ["_base_/iformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="b", drop_path_rate=0.4),
    neck=dict(in_channels=512),
    head=dict(in_channels=512),
)
optim_wrapper = dict(clip_grad=dict(max_norm=1.0))
train_dataloader = dict(batch_size=64)
