# SCFormer's ImageNet recipe. A variant's config adds its widths and its regularisation.
_base_ = ["in1k.py"]

model = dict(backbone=dict(type="SCFormer"))
optim_wrapper = dict(optimizer=dict(lr=2e-3))
# EMA with a decay of 0.9995, including the BatchNorm statistics.
custom_hooks = [dict(type="EMAHook", momentum=5e-4, update_buffers=True, priority="ABOVE_NORMAL")]
auto_scale_lr = dict(enable=False, base_batch_size=2048)
