# Attention at the full resolution of every feature map.
_base_ = ["../iformer_s_300e_in1k.py"]

model = dict(backbone=dict(arch=dict(_delete_=True, base="s", attention_strides=(1, 1, 1, 1))))
