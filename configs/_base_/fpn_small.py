# SCFormer-XXS with a Semantic FPN narrow enough to train from scratch on a CPU in minutes.
# A config adds its data, classes and schedule length.
_base_ = ["../fpn_scformer_xxs_40k_ade20k.py"]

model = dict(
    backbone=dict(init_cfg=None),
    neck=dict(out_channels=48),
    decode_head=dict(in_channels=[48] * 4, channels=48),
)

optim_wrapper = dict(optimizer=dict(lr=3e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, end=10),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
auto_scale_lr = None
randomness = dict(seed=0)
