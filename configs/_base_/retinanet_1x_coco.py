# RetinaNet, 1x schedule, on COCO. A variant's config adds `arch` and the neck's input widths.
_base_ = [
    "mmdet::_base_/models/retinanet_r50_fpn.py",
    "mmdet::_base_/datasets/coco_detection.py",
    "mmdet::_base_/schedules/schedule_1x.py",
    "mmdet::_base_/default_runtime.py",
]
custom_imports = dict(imports=["mmscformer", "mmscformer.det"])
runner_type = "MMSCFormerRunner"

model = dict(
    backbone=dict(
        _delete_=True,
        type="SCFormer",
        norm_cfg=dict(type="SyncBN"),
        # The paper starts from ImageNet weights: give those with --pretrained.
        init_cfg=dict(type="Pretrained", checkpoint="starter"),
    ),
)

# On COCO these give the same samples and scores as mmdet's classes, but check the files first.
train_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
val_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
test_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
val_evaluator = dict(type="CheckedCocoMetric")
test_evaluator = dict(type="CheckedCocoMetric")

optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=1e-4))
# The recipe's total batch: 8 GPUs with 2 images each.
auto_scale_lr = dict(enable=False, base_batch_size=16)
# With this, training keeps base_batch_size on any number of devices, and at a lower batch_size.
default_batch_size = 2
# In a run of another length, the milestones move in proportion.
recipe_schedule = dict(max_epochs=12, milestones=[8, 11])
