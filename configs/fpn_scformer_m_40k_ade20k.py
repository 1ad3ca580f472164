_base_ = ["_base_/fpn_40k_ade20k.py"]

model = dict(backbone=dict(arch="m"), neck=dict(in_channels=[48, 96, 200, 384]))
