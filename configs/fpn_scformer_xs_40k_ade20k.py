_base_ = ["_base_/fpn_40k_ade20k.py"]

model = dict(backbone=dict(arch="xs"), neck=dict(in_channels=[32, 64, 160, 256]))
