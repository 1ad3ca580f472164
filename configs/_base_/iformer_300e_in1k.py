# iFormer's ImageNet recipe. A variant's config adds its width and its regularisation.
# Our choice: mixed precision, as for SCFormer.
_base_ = ["in1k.py"]

model = dict(
    backbone=dict(type="IFormer"),
    neck=dict(norm_first=True, eps=1e-6),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.8), dict(type="CutMix", alpha=1.0)]),
)
optim_wrapper = dict(optimizer=dict(lr=1e-3, weight_decay=0.05))
auto_scale_lr = dict(enable=False, base_batch_size=1024)
