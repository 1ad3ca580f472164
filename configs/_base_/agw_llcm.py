# AGW on LLCM: SYSU-MM01's recipe, with random erasing. A variant's config adds `arch`.
_base_ = ["agw_sysu.py"]

model = dict(num_identities=713)

data_root = "data/LLCM"
erase = dict(type="RandomErasing", erase_prob=0.5, fill_color=[104, 116, 124])
train_dataloader = dict(
    dataset=dict(
        type="LLCM",
        data_root=data_root,
        pipeline=[*_base_.load, *_base_.augment, erase, _base_.pack],
    )
)
val_dataloader = dict(dataset=dict(type="LLCM", data_root=data_root))
test_dataloader = val_dataloader
val_evaluator = dict(protocols=["llcm_vis_to_ir", "llcm_ir_to_vis"])
test_evaluator = val_evaluator
