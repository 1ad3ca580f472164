_base_ = ["_base_/fpn_40k_ade20k.py"]

model = dict(backbone=dict(arch="l"), neck=dict(in_channels=[72, 144, 320, 512]))
