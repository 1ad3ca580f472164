# Mask R-CNN, 1x schedule, on COCO. A variant's config adds `arch` and the neck's input widths.
_base_ = [
    "mmdet::_base_/models/mask-rcnn_r50_fpn.py",
    "mmdet::_base_/datasets/coco_instance.py",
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
    # These differ from mmdet's only under --amp, where those pool large RoIs from the wrong level.
    roi_head=dict(
        bbox_roi_extractor=dict(type="Float32RoIExtractor"),
        mask_roi_extractor=dict(type="Float32RoIExtractor"),
    ),
)

# The same samples and scores as mmdet's own types give on COCO, with the files checked first.
train_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
val_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
test_dataloader = dict(dataset=dict(type="CheckedCocoDataset"))
val_evaluator = dict(type="CheckedCocoMetric")
test_evaluator = dict(type="CheckedCocoMetric")

optim_wrapper = dict(optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=1e-4))
# The recipe's total batch: 8 GPUs with 2 images each.
auto_scale_lr = dict(enable=False, base_batch_size=16)
# While the batch size is still this, training reaches that total on any number of devices.
default_batch_size = 2
