# Our choice: iFormer's recipe. SCFormer's paper has no UperNet.
_base_ = ["_base_/upernet_160k_ade20k.py"]

model = dict(
    backbone=dict(type="SCFormer", arch="l"),
    decode_head=dict(in_channels=[72, 144, 320, 512]),
    auxiliary_head=dict(in_channels=320),
)
