_base_ = ["_base_/agw_llcm.py"]

model = dict(backbone=dict(arch="ml"))
