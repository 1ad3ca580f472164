"""init's anchors serve every class, as judged by mmdet's own pipeline, anchors and assigner."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DATASETS, TASK_UTILS, DefaultScope
from mmengine.structures import InstanceData
from PIL import Image

import mmscformer
from mmscformer.apis.init.anchors import Anchors
from mmscformer.errors import DataError


def plan(*sides_by_class, size=None):
    """Plan for 20 images of 640x480. Each has 12 objects of the first class, and 1 of any other."""
    random = np.random.default_rng(0)
    Path("images").mkdir(exist_ok=True)
    coco = dict(images=[], annotations=[])
    coco["categories"] = [dict(id=i, name=f"kind{i}") for i in range(len(sides_by_class))]
    for image in range(20):
        noise = random.integers(0, 255, (6, 8), np.uint8)
        Image.fromarray(noise).resize((640, 480)).save(f"images/{image}.png")
        coco["images"].append(dict(id=image, file_name=f"{image}.png"))
        for label in [0] * 11 + list(range(len(sides_by_class))):
            sides = sides_by_class[label] * random.uniform(0.9, 1.1, 2)
            box = [*random.random(2) * ((640, 480) - sides), *sides]
            coco["annotations"].append(dict(image_id=image, category_id=label, bbox=box))
    Path("labels.json").write_text(json.dumps(coco))
    data = mmscformer.DetectionData(train_ann="labels.json", train_images="images", masks=False)
    return mmscformer.init_config("mine.py", data, size=size, timing=False, force=True)


def anchor_boxes(generator, height, width):
    sizes = [(-(-height // stride), -(-width // stride)) for stride, _ in generator.strides]
    return torch.cat(generator.grid_priors(sizes, device="cpu"))


def matched_fractions(path):
    """Return, for each class, the fraction of its training objects that get a positive anchor."""
    cfg = mmscformer.load_config(path)
    matched = [[] for _ in cfg.classes]
    np.random.seed(0)
    with DefaultScope.overwrite_default_scope("mmdet"):
        generator = TASK_UTILS.build(cfg.model.rpn_head.anchor_generator)
        assigner = TASK_UTILS.build(cfg.model.train_cfg.rpn.assigner)
        dataset = DATASETS.build(cfg.train_dataloader.dataset)
    for index in list(range(len(dataset))) * 3:
        sample = dataset[index]["data_samples"]
        truth = InstanceData(bboxes=sample.gt_instances.bboxes.tensor)
        truth.labels = sample.gt_instances.labels
        anchors = InstanceData(priors=anchor_boxes(generator, *sample.img_shape))
        assigned = assigner.assign(anchors, truth).gt_inds
        for number, label in enumerate(truth.labels.tolist(), 1):
            matched[label].append(number in assigned)
    return [np.mean(values) for values in matched]


@pytest.mark.parametrize(
    ("common", "rare"),
    [
        pytest.param((110, 100), (36, 36), id="small"),
        pytest.param((110, 100), (13, 13), id="tiny"),
        pytest.param((14, 14), (420, 400), id="large"),
        pytest.param((60, 60), (20, 330), id="long"),
    ],
)
def test_a_rare_class_of_another_size_or_shape_gets_anchors(common, rare):
    written = plan(common, rare)
    assert min(matched_fractions(written.path)) > 0.7
    assert not any("anchor" in note for note in written.notes)


def test_the_estimated_overlaps_are_near_those_with_real_anchors():
    from mmdet.models.task_modules import AnchorGenerator
    from mmdet.structures.bbox import bbox_overlaps

    anchors = Anchors([8, 16, 32], [2.5, 4.0], [0.5, 1.0, 2.0])
    random = np.random.default_rng(0)
    sides = np.exp(random.uniform(1.5, 5.5, (300, 2)))
    corners = random.uniform(96, 160, (300, 2)) - sides / 2
    boxes = torch.tensor(np.hstack([corners, corners + sides])).float()
    grid = anchor_boxes(AnchorGenerator(**anchors._asdict()), 256, 256)
    errors = anchors.best_ious(sides) - bbox_overlaps(boxes, grid).amax(1).numpy()
    assert abs(errors.mean()) < 0.01
    assert np.percentile(abs(errors), 90) < 0.08


def test_a_class_that_no_anchor_can_match_is_named_and_alone_it_is_refused():
    written = plan((60, 60), (560, 2), size=320)
    assert any("'kind1' are too small or thin" in note for note in written.notes)
    assert any("match 92% of the objects" in choice for choice in written.choices)
    with pytest.raises(DataError, match="the objects of 'kind0' are too small or thin"):
        plan((560, 2), size=320)
