_base_ = ["_base_/iformer_300e_in1k.py"]

model = dict(
    backbone=dict(arch="s", drop_path_rate=0.2),
    neck=dict(in_channels=384),
    head=dict(in_channels=384),
)
train_dataloader = dict(sampler=dict(type="DefaultSampler"))  # No repeated augmentation.
