# Not in the paper: each SCA keeps only its square pool.
_base_ = ["../scformer_ml_300e_in1k.py"]

pool_sizes = [[(8, 8)], [(4, 4)], [(2, 2)], [(1, 1)]]
model = dict(backbone=dict(arch=dict(_delete_=True, base="ml", pool_sizes=pool_sizes)))
