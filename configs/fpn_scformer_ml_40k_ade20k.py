_base_ = ["_base_/fpn_40k_ade20k.py"]

model = dict(backbone=dict(arch="ml"), neck=dict(in_channels=[64, 128, 300, 512]))
