# AGW on SYSU-MM01, at 224x224. A variant's config adds `arch`.
_base_ = ["mmpretrain::_base_/default_runtime.py"]
custom_imports = dict(imports=["mmscformer", "mmscformer.reid"])
runner_type = "MMSCFormerRunner"

# Our choice: the last stage keeps its stride and has an output norm; there are no non-local blocks.
model = dict(
    type="AGW",
    data_preprocessor=dict(
        type="ClsDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        to_rgb=True,
    ),
    backbone=dict(
        type="SCFormer",
        out_indices=(3,),
        norm_cfg=dict(type="SyncBN"),
        # The paper starts from ImageNet weights: give those with --pretrained.
        init_cfg=dict(type="Pretrained", checkpoint="starter"),
    ),
    num_identities=395,
)

load = [dict(type="LoadImageFromFile"), dict(type="Resize", scale=(224, 224))]
augment = [dict(type="RandomCrop", crop_size=224, padding=10), dict(type="RandomFlip", prob=0.5)]
pack = dict(type="PackInputs", meta_keys=("shot",))

data_root = "data/SYSU-MM01"
train_dataloader = dict(
    batch_size=64,  # 8 identities, each with 4 visible and 4 infrared images.
    num_workers=4,
    sampler=dict(type="DefaultSampler"),
    batch_sampler=dict(type="IdentityBatchSampler", per_modality=4),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="SYSUMM01", data_root=data_root, pipeline=[*load, *augment, pack]),
)
val_dataloader = dict(
    batch_size=64,
    num_workers=4,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="SYSUMM01", data_root=data_root, test_mode=True, pipeline=[*load, pack]),
)
test_dataloader = val_dataloader
val_evaluator = dict(type="CrossModalRetrieval", protocols=["sysu_all", "sysu_indoor"])
test_evaluator = val_evaluator

optim_wrapper = dict(
    type="OptimWrapper",
    optimizer=dict(type="SGD", lr=0.1, momentum=0.9, nesterov=True, weight_decay=5e-4),
    paramwise_cfg=dict(
        custom_keys=dict(backbone=dict(lr_mult=0.1), infrared_stem=dict(lr_mult=0.1))
    ),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, end=10),
    dict(type="MultiStepLR", milestones=[20, 50], gamma=0.1),
]
train_cfg = dict(by_epoch=True, max_epochs=81, val_interval=9)
val_cfg = dict()
test_cfg = dict()
default_hooks = dict(checkpoint=dict(max_keep_ckpts=3))
auto_scale_lr = dict(enable=False, base_batch_size=64)
# Unless batch_size is changed from this, training keeps base_batch_size on any number of devices.
default_batch_size = 64
# In a run of another length, the milestones move in proportion.
recipe_schedule = dict(max_epochs=81, milestones=[20, 50])
