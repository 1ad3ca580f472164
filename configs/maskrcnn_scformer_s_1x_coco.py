_base_ = ["_base_/maskrcnn_1x_coco.py"]

model = dict(backbone=dict(arch="s"), neck=dict(in_channels=[40, 80, 200, 320]))
