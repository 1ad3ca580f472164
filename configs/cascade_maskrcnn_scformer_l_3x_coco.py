_base_ = ["_base_/cascade_maskrcnn_3x_coco.py"]

model = dict(backbone=dict(arch="l"), neck=dict(in_channels=[72, 144, 320, 512]))
