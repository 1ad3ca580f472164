_base_ = ["_base_/fpn_40k_ade20k.py"]

model = dict(backbone=dict(arch="s"), neck=dict(in_channels=[40, 80, 200, 320]))
