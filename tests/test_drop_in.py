"""SCFormer in the toolboxes' own configs, with only the backbone and its consumer changed."""

import importlib
from pathlib import Path

import pytest
import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.optim import OptimWrapper
from mmengine.registry import MODELS, DefaultScope

WIDTHS = [24, 48, 120, 192]
CASES = {
    "retinanet": ("mmdet", "retinanet/retinanet_r50_fpn_1x_coco.py", "neck"),
    "cascade": ("mmdet", "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py", "neck"),
    "mask2former": ("mmdet", "mask2former/mask2former_r50_8xb2-lsj-50e_coco.py", "panoptic_head"),
    "upernet": ("mmseg", "upernet/upernet_r50_4xb4-80k_ade20k-512x512.py", "decode_head"),
    "segformer": ("mmseg", "segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py", "decode_head"),
    "classifier": ("mmpretrain", "resnet/resnet50_8xb32_in1k.py", "head"),
}


def detection_batch():
    from mmdet.testing import demo_mm_inputs

    return demo_mm_inputs(1, [[3, 64, 64]], num_items=[2], with_mask=True)


def segmentation_batch():
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    samples = [
        SegDataSample(metainfo=dict(ori_shape=(64, 64), img_shape=(64, 64))) for _ in range(2)
    ]
    for sample in samples:
        sample.gt_sem_seg = PixelData(data=torch.randint(150, (1, 64, 64)))
    return dict(inputs=list(torch.rand(2, 3, 64, 64) * 255), data_samples=samples)


def classification_batch():
    from mmpretrain.structures import DataSample

    samples = [DataSample().set_gt_label(label) for label in (3, 7)]
    return dict(inputs=torch.rand(2, 3, 64, 64) * 255, data_samples=samples)


BATCH_AND_PREDICTION = {
    "mmdet": (detection_batch, "pred_instances"),
    "mmseg": (segmentation_batch, "pred_sem_seg"),
    "mmpretrain": (classification_batch, "pred_score"),
}


@pytest.mark.parametrize("name", CASES)
def test_one_training_step_and_one_prediction(name):
    toolbox, base, consumer = CASES[name]
    folder = Path(importlib.import_module(toolbox).__file__).parent / ".mim/configs"
    changes = {"backbone": dict(_delete_=True, type="SCFormer", arch="xxs")}
    changes[consumer] = dict(in_channels=192 if name == "classifier" else WIDTHS)
    if toolbox == "mmseg":
        changes["pretrained"] = None
    if name == "upernet":
        changes["auxiliary_head"] = dict(in_channels=120)
    Path("mine.py").write_text(
        f"_base_ = [{str(folder / base)!r}]\n"
        f"custom_imports = dict(imports=['mmscformer'])\nmodel = {changes!r}\n"
    )
    cfg = Config.fromfile("mine.py")
    make_batch, prediction = BATCH_AND_PREDICTION[toolbox]
    # Only to keep the test quick.
    if name == "cascade":
        cfg.model.train_cfg.rpn_proposal.max_per_img = cfg.model.test_cfg.rpn.max_per_img = 8
    if name == "mask2former":
        cfg.model.data_preprocessor.batch_augments[0].size = (64, 64)
    if toolbox == "mmseg":
        cfg.model.data_preprocessor.size = (64, 64)

    with DefaultScope.overwrite_default_scope(toolbox):
        model = revert_sync_batchnorm(MODELS.build(cfg.model))
        model.init_weights()
        first_conv = model.backbone.stem[0].conv.weight
        before = first_conv.clone()
        optimizer = OptimWrapper(torch.optim.SGD(model.parameters(), lr=1e-4))
        assert model.train_step(make_batch(), optimizer)["loss"].isfinite()
        assert first_conv.isfinite().all()
        assert not torch.equal(first_conv, before)
        with torch.no_grad():
            assert prediction in model.eval().test_step(make_batch())[0]
