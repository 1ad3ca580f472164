"""Large and crowded images: the memory-saving code matches mmdet's, and rare bad boxes pass."""

import json
import tracemalloc
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from mmdet.models.roi_heads.mask_heads import fcn_mask_head
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image
from pycocotools import mask as mask_utils

import mmscformer
from mmscformer.data import rle
from mmscformer.data.formats.reader import read_coco
from mmscformer.data.predictions import DrawnObject, draw_objects
from mmscformer.data.source import DatasetSource
from mmscformer.det import models, transforms
from mmscformer.errors import DataError

from ..helpers import assert_same_tensors, config, saved, tiny_config
from ..user_data import scenes


def test_decode_window_agrees_with_pycocotools():
    random = np.random.default_rng(0)
    for _ in range(200):
        mask = random.random(random.integers(1, 9, 2)) < random.choice([0, 0.1, 0.5, 1])
        encoded = rle.encode(mask)
        window, pixels = rle.decode_window(encoded)
        assert np.array_equal(mask[window], pixels)
        assert pixels.sum() == mask.sum()
        assert list(pixels.shape[::-1]) == mask_utils.toBbox(encoded)[2:].tolist()


@pytest.mark.parametrize("split", ["train", "val"])
def test_lazy_masks_give_mmdets_samples(shared_data, monkeypatch, split):
    monkeypatch.setattr(transforms, "MAX_BITMAP_BYTES", 0)
    settings = config("maskrcnn_scformer_s_1x_coco", None, shared_data / "coco")
    settings = settings[f"{split}_dataloader"].dataset
    with DefaultScope.overwrite_default_scope("mmdet"):
        datasets = DATASETS.build(settings), DATASETS.build({**settings, "type": "CocoDataset"})
    for index in range(0, 90, 15):
        samples = []
        for dataset in datasets:
            np.random.seed(index)
            samples.append(dataset[index]["data_samples"])
        for part in ("gt_instances", "ignored_instances"):
            assert np.array_equal(*(sample.get(part).masks.to_ndarray() for sample in samples))


def test_saving_memory_changes_neither_weights_nor_detections(shapes, monkeypatch):
    def run(folder):
        options = {"train_cfg.max_epochs": 1, "model.test_cfg.rcnn.score_thr": 0}
        options["val_evaluator.outfile_prefix"] = f"{folder}/found"
        mmscformer.train(tiny_config("det", shapes, options), work_dir=folder)
        return json.loads(Path(folder, "found.segm.json").read_text())

    plain = run("plain")
    monkeypatch.setattr(transforms, "MAX_BITMAP_BYTES", 0)
    monkeypatch.setattr(models, "MAX_BITMAP_BYTES", 0)
    monkeypatch.setattr(models, "_MAX_PAIRS", 1)
    encode_mask = Mock(wraps=models.encode_mask)
    monkeypatch.setattr(models, "encode_mask", encode_mask)
    assert run("lazy") == plain
    assert encode_mask.call_count == len(plain) == 15
    assert_same_tensors(*(saved(f"{d}/epoch_1.pth")["state_dict"] for d in ("plain", "lazy")))


def write_crowded(side, boxes):
    Path("images").mkdir()
    for name in "ab":
        Image.new("1", (side, side)).save(f"images/{name}.png")
    records = [dict(category_id=1, bbox=box, segmentation=[scenes.ring(1, box)]) for box in boxes]
    coco = dict(
        images=[dict(id=name, file_name=f"{name}.png") for name in "ab"],
        annotations=[{**record, "image_id": name} for name in "ab" for record in records],
        categories=[dict(id=1, name="cell")],
    )
    Path("labels.json").write_text(json.dumps(coco))
    return coco


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_sample_never_holds_its_masks_at_full_size(dummy_starter, pretrained):
    write_crowded(2048, [[20 * i, 20 * i, 90, 90] for i in range(80)])  # 335 MB of masks.
    data = mmscformer.DetectionData(train_ann="labels.json", train_images="images")
    options = dict(arch="xxs", size=256, timing=False, pretrained=pretrained)
    cfg = mmscformer.load_config(mmscformer.init_config("mine.py", data, **options).path)
    with DefaultScope.overwrite_default_scope("mmdet"):
        datasets = [DATASETS.build(cfg[f"{s}_dataloader"].dataset) for s in ("train", "val")]
    tracemalloc.start()
    counts = [len(dataset[0]["data_samples"].gt_instances.masks) for dataset in datasets]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert counts[0] > 20
    assert counts[1] == 80
    assert peak < 60e6


def test_inits_timed_validation_pastes_one_large_mask_at_a_time(dummy_starter, monkeypatch):
    write_crowded(2048, [[20 * i, 20 * i, 400, 400] for i in range(4)])
    pasted, paste = [], fcn_mask_head.FCNMaskHead._predict_by_feat_single

    def recording(head, mask_preds, *args, **kwargs):
        pasted.append(len(mask_preds))
        return paste(head, mask_preds, *args, **kwargs)

    monkeypatch.setattr(fcn_mask_head.FCNMaskHead, "_predict_by_feat_single", recording)
    monkeypatch.setattr("mmscformer.apis.init.dry_run._MAX_SECONDS", 1e-9)
    data = mmscformer.DetectionData(train_ann="labels.json", train_images="images")
    mmscformer.init_config("mine.py", data, arch="xxs", size=128)
    assert set(pasted) == {1}
    assert len(pasted) > 32  # Together they would take over 64 MB.


def test_objects_that_resizing_erases_are_named_as_the_cause(dummy_starter):
    write_crowded(640, [[20, 20, 60, 6]])
    data = mmscformer.DetectionData(train_ann="labels.json", train_images="images")
    path = mmscformer.init_config("mine.py", data, arch="xxs", timing=False).path
    options = {"train_dataloader.dataset.pipeline.2.scale": (64, 64)}
    options["+train_dataloader.dataset.max_refetch"] = 5
    with pytest.raises(DataError, match=r"no object in 5 images.*raise `scale`"):
        mmscformer.train(path, cfg_options=options)


def issues_with(change, masks=True, objects=100):
    coco = write_crowded(200, [[i, i, 20, 20] for i in range(objects)])
    coco["annotations"][0].update(change)
    Path("labels.json").write_text(json.dumps(coco))
    read = read_coco(DatasetSource("labels.json", "images", masks=masks))
    kept = sum(len(image.objects) for image in read.images)
    return "\n".join(read.issues.errors), "\n".join(read.issues.notes), kept


@pytest.mark.parametrize(
    ("change", "masks", "phrase", "kept"),
    [
        (dict(bbox=[0, 0, 150, 150]), True, "do not fit their masks", 200),
        (dict(bbox=[300, 0, 9, 9], segmentation=[]), False, "outside their image", 199),
        (dict(bbox=[190, 0, 900, 9], segmentation=[]), False, "mostly outside", 200),
    ],
)
def test_one_bad_box_among_many_is_a_note(change, masks, phrase, kept):
    errors, notes, count = issues_with(change, masks)
    assert not errors
    assert phrase in notes
    assert count == kept


def test_one_bad_box_among_few_is_an_error_that_names_the_config_key():
    errors, *_ = issues_with(dict(bbox=[0, 0, 150, 150]), objects=5)
    assert "boxes_from_masks=True" in errors


def test_a_box_may_span_a_ring_that_is_too_short_to_keep():
    rings = [scenes.ring(1, [0, 0, 20, 20]), [149, 149, 150, 150]]
    errors, notes, _ = issues_with(dict(bbox=[0, 0, 150, 150], segmentation=rings), objects=5)
    assert not errors
    assert "stray rings" in notes
    assert "do not fit" not in notes


def test_a_box_of_any_height_is_refused_and_can_be_drawn():
    errors, *_ = issues_with(dict(bbox=[5, 5, 9, 2147483647], segmentation=[]), masks=False)
    assert "ten times the image size" in errors
    tall = DrawnObject(0, [100, 5, 300, 2147483647], None, "0.5")
    drawn = np.asarray(draw_objects(np.zeros((512, 512, 3), np.uint8), ["a"], [tall]))
    assert drawn[511, 100].any()
    assert not drawn[511, 200].any()
