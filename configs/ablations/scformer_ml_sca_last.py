# Nearest to Table 6, row 2: SCA in each stage's last block. See docs/paper.md.
_base_ = ["../scformer_ml_300e_in1k.py"]

depths = (3, 3, 9, 3)
mixers = [["conv7"] * (depth - 1) + ["sca"] for depth in depths]
model = dict(
    backbone=dict(
        arch=dict(_delete_=True, base="ml", depths=depths, mixers=mixers, depthwise_ffn_stages=0)
    )
)
