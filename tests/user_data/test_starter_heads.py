"""The starter heads: what they know, and how they fit the detectors that init plans."""

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from PIL import Image
from pycocotools.coco import COCO
from torchvision.ops import box_iou

import mmscformer
from mmscformer.backbones.scformer import SCFORMER_VARIANTS
from mmscformer.checkpoint.starter import HEADS_FILE
from mmscformer.checkpoint.starter_heads import starter_heads
from mmscformer.errors import CheckpointError
from mmscformer.inference.load_model import build_model

from ..helpers import saved
from .test_planning import FEW_OBJECTS, STANDING_STILL, init, instances

LAYER = "rpn_head.rpn_conv.weight"


def started(cfg, options=None):
    cfg = mmscformer.load_config(cfg, options)
    with DefaultScope.overwrite_default_scope("mmdet"):
        model = build_model(cfg)
        model.init_weights()
    model.load_state_dict(starter_heads(model).state, strict=False)
    return model.eval()


def pyramid(model, pixels):
    return model.extract_feat(model.data_preprocessor({"inputs": [pixels]})["inputs"])


@torch.no_grad()
def refine_and_segment(model, maps, boxes):
    rois = torch.nn.functional.pad(boxes, (1, 0))
    head = model.roi_head
    deltas = head._bbox_forward(maps, rois)["bbox_pred"]
    masks = head._mask_forward(maps, rois)["mask_preds"]
    return head.bbox_head.bbox_coder.decode(boxes, deltas[:, -4:]), masks


@pytest.mark.parametrize("arch", SCFORMER_VARIANTS)
def test_they_correct_boxes_and_outline_objects_in_photos_that_they_never_saw(arch, shared_data):
    model = started(init(instances(), arch=arch, size=640)[0])
    coco = COCO(shared_data / "coco/annotations/instances_val2017.json")
    torch.manual_seed(0)
    rows = []
    for image_id in sorted(coco.imgToAnns)[:12]:
        objects = [o for o in coco.imgToAnns[image_id] if o["area"] > 400 and not o["iscrowd"]]
        photo = Image.open(shared_data / "coco/val2017" / coco.imgs[image_id]["file_name"])
        bgr = torch.from_numpy(np.array(photo.convert("RGB"))).flip(2).movedim(2, 0)
        with torch.no_grad():
            maps = pyramid(model, bgr)
        for obj in objects:
            x, y, width, height = obj["bbox"]
            truth = torch.tensor([[x, y, x + width, y + height]])
            shifted = truth + (torch.rand(4) - 0.5) * 0.5 * torch.tensor([width, height] * 2)
            (refined, _), (_, masks) = refine_and_segment(model, maps, torch.cat([shifted, truth]))
            outline = Image.fromarray(coco.annToMask(obj)).crop(truth[0].tolist()).resize((28, 28))
            mask = torch.from_numpy(np.array(outline)) > 0
            ious = box_iou(torch.stack([shifted[0], refined]), truth)[:, 0].tolist()
            rows.append([*ious, mask.float().mean(), ((masks[-1] > 0) == mask).float().mean()])
    shifted_iou, refined_iou, accuracy_of_a_full_box, accuracy = np.mean(rows, axis=0)
    assert refined_iou > shifted_iou + 0.02
    assert accuracy > accuracy_of_a_full_box + 0.1


def test_wider_heads_and_fewer_levels_compute_the_same():
    data = instances()
    on_cpu, on_gpu = (init(data, device=device, size=640)[0] for device in ("cpu", "cuda"))
    assert (on_cpu.model.neck.start_level, on_cpu.model.neck.out_channels) == (1, 64)
    narrow = started(on_cpu)
    options = {
        "model.roi_head.mask_head.num_convs": 2,
        "model.roi_head.bbox_head.reg_class_agnostic": False,
    }
    wide = started(on_gpu, options)
    pixels = torch.rand(3, 160, 160) * 255
    narrow_maps, wide_maps = pyramid(narrow, pixels), pyramid(wide, pixels)
    assert [len(level[0]) for level in wide_maps] == [256] * 5
    close = dict(rtol=1e-3, atol=1e-3)
    torch.testing.assert_close([level[:, ::4] for level in wide_maps[1:]], narrow_maps, **close)
    # One small box, for which each model pools from the first of the feature maps.
    box = torch.tensor([[20.0, 30, 50, 70]])
    for extractor in wide.roi_head.bbox_roi_extractor, wide.roi_head.mask_roi_extractor:
        extractor.roi_layers[0].spatial_scale = 1 / 8
    torch.testing.assert_close(
        refine_and_segment(wide, wide_maps[1:], box),
        refine_and_segment(narrow, narrow_maps, box),
        **close,
    )


def test_extra_mask_convs_pass_their_input_on():
    conv = started(init(instances(), device="cuda")[0]).roi_head.mask_head.convs[3].conv
    features = torch.rand(1, 256, 14, 14)
    torch.testing.assert_close(conv(features), features)


@pytest.mark.parametrize(("pretrained", "is_loaded"), [(None, True), (False, False)])
def test_training_starts_from_them_only_with_their_backbone(pretrained, is_loaded):
    cfg, choices = init(instances(), arch="xxs", size=64)
    assert "neck and heads start from the starter weights" in choices
    runner = mmscformer.train(cfg, pretrained=pretrained, cfg_options=STANDING_STILL | FEW_OBJECTS)
    shipped = saved(HEADS_FILE)["state_dict"][LAYER].float()
    assert torch.equal(runner.model.state_dict()[LAYER], shipped) == is_loaded
    start = runner.run_record["initial_weights"]
    assert (start and start["source"]) == ("starter" if is_loaded else None)


def test_a_whole_model_to_start_from_takes_their_place():
    cfg, _ = init(instances(), size=64)
    state = build_model(cfg).state_dict()
    torch.save(state, "earlier.pth")
    options = STANDING_STILL | FEW_OBJECTS | {"load_from": "earlier.pth"}
    runner = mmscformer.train(cfg, cfg_options=options)
    assert torch.equal(runner.model.state_dict()[LAYER], state[LAYER])


def test_a_random_backbone_does_not_get_them():
    assert "heads_from" not in init(instances(), pretrained=False)[0]


@pytest.mark.parametrize(
    "change", [{"model.neck.norm_cfg": None}, {"model.roi_head.bbox_head.roi_feat_size": 5}]
)
def test_a_model_that_they_cannot_fit_is_refused(change):
    with pytest.raises(CheckpointError, match="remove heads_from"):
        started(init(instances())[0], change)
