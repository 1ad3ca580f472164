# Our choice: SCFormer's recipe, not the one in iFormer's paper, so that the two are comparable.
_base_ = ["_base_/maskrcnn_1x_coco.py"]

model = dict(backbone=dict(type="IFormer", arch="b"), neck=dict(in_channels=[96, 192, 384, 512]))
