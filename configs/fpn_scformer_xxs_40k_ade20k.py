_base_ = ["_base_/fpn_40k_ade20k.py"]

model = dict(backbone=dict(arch="xxs"), neck=dict(in_channels=[24, 48, 120, 192]))
