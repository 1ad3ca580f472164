# The segmentor of `mmscformer demo`, which generates this dataset.
_base_ = ["../_base_/fpn_small.py"]

data_root = "work_dirs/demo/data"
shapes = dict(
    type="CheckedSegDataset",
    data_root=data_root,
    metainfo=dict(
        classes=["background", "circle", "square", "triangle"],
        palette=[[0, 0, 0], [230, 60, 60], [60, 200, 90], [70, 110, 240]],
    ),
)
model = dict(data_preprocessor=dict(size=(128, 128)), decode_head=dict(num_classes=4))

train_dataloader = dict(
    batch_size=4,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        **shapes,
        data_prefix=dict(img_path="images/train", seg_map_path="labels/train"),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackSegInputs"),
        ],
    ),
)
val_dataloader = dict(
    num_workers=0,
    persistent_workers=False,
    dataset=dict(
        **shapes,
        data_prefix=dict(img_path="images/val", seg_map_path="labels/val"),
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="PackSegInputs"),
        ],
    ),
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=6e-3))
train_cfg = dict(max_iters=300, val_interval=300)
