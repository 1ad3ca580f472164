_base_ = ["_base_/maskrcnn_1x_coco.py"]

model = dict(backbone=dict(arch="xs"), neck=dict(in_channels=[32, 64, 160, 256]))
