# Choice: SCFormer's recipe unchanged, so that the two compare. It is not iFormer's paper's.
_base_ = ["_base_/maskrcnn_1x_coco.py"]

model = dict(backbone=dict(type="IFormer", arch="s"), neck=dict(in_channels=[96, 192, 320, 384]))
