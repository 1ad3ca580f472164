_base_ = ["_base_/upernet_160k_ade20k.py"]

model = dict(
    backbone=dict(type="IFormer", arch="s"),
    decode_head=dict(in_channels=[96, 192, 320, 384]),
    auxiliary_head=dict(in_channels=320),
)
