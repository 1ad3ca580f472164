_base_ = ["_base_/maskrcnn_1x_coco.py"]

model = dict(backbone=dict(arch="xxs"), neck=dict(in_channels=[24, 48, 120, 192]))
