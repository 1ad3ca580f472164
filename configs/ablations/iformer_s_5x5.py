# 5x5 depthwise convs. Our choice: both convs in a mixer change, and its max-pool stays 3x3.
_base_ = ["../iformer_s_300e_in1k.py"]

model = dict(backbone=dict(arch=dict(_delete_=True, base="s", kernel_size=5)))
