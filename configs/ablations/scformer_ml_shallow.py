# Table 6, row 6: ML with 8 blocks in its third stage.
_base_ = ["../scformer_ml_300e_in1k.py"]

model = dict(backbone=dict(arch=dict(_delete_=True, base="ml", depths=(2, 4, 8, 4))))
