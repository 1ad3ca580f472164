_base_ = ["_base_/cascade_maskrcnn_3x_coco.py"]

model = dict(backbone=dict(arch="ml"), neck=dict(in_channels=[64, 128, 300, 512]))
