# A check that labels reach the loss intact: memorise six ADE20K training images, without
# augmentation, and score on those same six. It measures no generalisation.
_base_ = ["../_base_/fpn_small.py"]

six_images = dict(
    indices=6,
    data_prefix=dict(img_path="images/training", seg_map_path="annotations/training"),
)
model = dict(data_preprocessor=dict(size=(160, 160)))

train_dataloader = dict(
    batch_size=6,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        **six_images,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="Resize", scale=(160, 160)),
            dict(type="PackSegInputs"),
        ],
    ),
)
val_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        **six_images,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=(160, 160)),
            dict(type="LoadAnnotations"),
            dict(type="PackSegInputs"),
        ],
    ),
)
test_dataloader = val_dataloader

train_cfg = dict(max_iters=150, val_interval=150)
