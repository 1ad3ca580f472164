# Nearest to Table 6, rows 3 and 4: alternating ILR and SCA, and no SFFN. See docs/paper.md.
_base_ = ["../scformer_ml_300e_in1k.py"]

model = dict(
    backbone=dict(arch=dict(_delete_=True, base="ml", depths=(2, 4, 8, 4), depthwise_ffn_stages=0))
)
