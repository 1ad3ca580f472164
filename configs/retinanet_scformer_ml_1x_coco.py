_base_ = ["_base_/retinanet_1x_coco.py"]

model = dict(backbone=dict(arch="ml"), neck=dict(in_channels=[64, 128, 300, 512]))
