_base_ = ["_base_/agw_sysu.py"]

model = dict(backbone=dict(arch="l"))
