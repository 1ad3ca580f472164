_base_ = ["_base_/iformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="l", drop_path_rate=0.5),
    neck=dict(in_channels=640),
    head=dict(in_channels=640),
)
optim_wrapper = dict(clip_grad=dict(max_norm=1.0))
train_dataloader = dict(batch_size=64)
