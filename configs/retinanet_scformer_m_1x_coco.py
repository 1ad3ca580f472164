_base_ = ["_base_/retinanet_1x_coco.py"]

model = dict(backbone=dict(arch="m"), neck=dict(in_channels=[48, 96, 200, 384]))
