import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from mmdet.evaluation import CocoMetric
from mmengine.logging import MMLogger
from mmengine.registry import DefaultScope
from PIL import Image
from pycocotools.coco import COCO

from mmscformer.data.formats.reader import read_coco
from mmscformer.data.source import DatasetSource
from mmscformer.det.dataset import CheckedCocoDataset
from mmscformer.det.metric import CheckedCocoMetric
from mmscformer.errors import DataError

from ..helpers import config
from ..user_data import scenes
from . import quirks


@pytest.fixture(autouse=True)
def _mmdet_scope():
    with DefaultScope.overwrite_default_scope("mmdet"):
        yield


def dataset(masks=True, classes=scenes.CLASSES, ann_file="labels.json", images="images", **options):
    pipeline = [dict(type="LoadImageFromFile"), dict(type="LoadAnnotations", with_mask=masks)]
    return CheckedCocoDataset(
        ann_file=str(ann_file),
        data_prefix=dict(img=str(images)),
        metainfo=dict(classes=classes),
        pipeline=pipeline,
        **options,
    )


def score(data, shapes=scenes.SHAPES, kinds=("bbox", "segm"), **options):
    """Return the metric's scores when ``shapes`` are the predictions."""
    metric = CheckedCocoMetric(metric=kinds, classwise=True, **options)
    metric.dataset_meta = data.metainfo
    for image in range(len(data)):
        found = [shape for shape in shapes if shape[0] == image]
        predicted = dict(
            bboxes=torch.tensor([[x, y, x + w, y + h] for *_, (x, y, w, h) in found]).view(-1, 4),
            labels=torch.tensor([label for _, label, _ in found]),
            scores=torch.linspace(0.9, 0.8, len(found)),
            masks=[scenes.rle(*shape) for shape in found],
        )
        sample = dict(img_id=data.get_data_info(image)["img_id"], ori_shape=(1, 1))
        metric.process({}, [dict(sample, pred_instances=predicted)])
    return metric.evaluate(len(data))


def assert_reads_as(shapes=scenes.SHAPES, masks=True, **options):
    training = dataset(masks, filter_cfg=dict(filter_empty_gt=True), **options)
    assert len(training) == 3
    for image in range(3):
        sample, expected = training[image], [s for s in shapes if s[0] == image]
        kept = ~sample["gt_ignore_flags"]
        assert np.abs(sample["img"][..., ::-1] - np.asarray(scenes.scene(image), float)).mean() < 12
        assert sample["gt_bboxes_labels"][kept].tolist() == [label for _, label, _ in expected]
        boxes = [[x, y, x + w, y + h] for *_, (x, y, w, h) in expected]
        np.testing.assert_allclose(sample["gt_bboxes"].tensor[kept], boxes, atol=1)
        if masks:
            assert np.array_equal(
                sample["gt_masks"].masks[kept], [scenes.mask(*s) for s in expected]
            )
    kinds = ["bbox", "segm"] if masks else ["bbox"]
    scores = score(dataset(masks, test_mode=True, **options), shapes, kinds)
    assert [scores[f"coco/{kind}_mAP"] for kind in kinds] == [1.0] * len(kinds)


@pytest.mark.parametrize("name", quirks.SAME_AS_CLEAN)
def test_an_unambiguous_quirk_is_repaired(name):
    scenes.write_instances(quirks.SAME_AS_CLEAN[name])
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert_reads_as()
    assert read_coco(DatasetSource("labels.json", "images")).classes == scenes.CLASSES
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize("seed", range(15))
def test_quirks_combined(seed):
    families = [
        [
            "image_ids_from_0",
            "string_image_ids",
            "mixed_image_ids",
            "string_image_ids_in_annotations",
        ],
        ["category_ids_from_0", "categories_out_of_id_order", "dummy_category_same_name"],
        ["no_annotation_ids", "annotation_ids_from_0", "annotation_ids_repeated"],
        [
            "flat_polygon",
            "uncompressed_rle",
            "compressed_rle",
            "point_pairs",
            "short_polygon_extra",
        ],
        ["backslash_names", "stale_folder_names", "exif_rotated"],
        ["no_width_height", "sizes_as_text"],
        ["no_area", "area_0"],
        ["no_iscrowd", "iscrowd_as_text"],
        ["box_numbers_as_strings", "box_drawn_backwards"],
        ["categories_repeated"],
        ["utf8_bom", "utf16"],
    ]
    rng = random.Random(seed)
    scenes.write_instances(*(quirks.SAME_AS_CLEAN[rng.choice(family)] for family in families))
    assert_reads_as()


@pytest.mark.parametrize("name", quirks.REFUSED)
def test_an_ambiguous_or_broken_file_is_refused_by_name(name):
    quirk, message = quirks.REFUSED[name]
    scenes.write_instances(quirk)
    with pytest.raises(DataError, match=message) as refusal:
        dataset()
    assert "labels.json" in str(refusal.value)


@pytest.mark.parametrize(
    ("quirk", "options"),
    [
        (quirks.all_iscrowd, dict(crowd_as_objects=True)),
        (quirks.boxes_only, dict(masks=False)),
        (quirks.boxes_from_centre, dict(boxes_from_masks=True)),
        (quirks.exif_ignored, dict(ignore_exif=True)),
        (quirks.reordered, {}),
    ],
)
def test_an_option_resolves_an_ambiguous_file(quirk, options):
    scenes.write_instances(quirk)
    assert_reads_as(**options)


def test_corner_boxes_are_noticed_without_masks():
    scenes.write_instances(quirks.corner_boxes, quirks.boxes_only)
    with pytest.raises(DataError, match=r"look like \[x1, y1, x2, y2\]"):
        dataset(masks=False)


def test_an_object_with_no_real_polygon_is_left_out_and_reported_once(log):
    scenes.write_instances(quirks.one("annotations", 1, segmentation=[[4, 6, 9, 20]]))
    MMLogger.get_instance("a run of its own")
    assert_reads_as(scenes.SHAPES[1:])
    assert log().count("only polygon has fewer than 3 points: annotation 1") == 1


def test_a_crowd_region_is_ignored():
    scenes.write_instances(quirks.one("annotations", 8, iscrowd=1))
    assert_reads_as(scenes.SHAPES[:7] + scenes.SHAPES[8:])
    assert score(dataset(test_mode=True))["coco/segm_mAP"] == 1.0


def test_an_image_without_objects_is_kept_for_scoring():
    scenes.write_instances(quirks.blank_image)
    assert_reads_as()
    assert len(dataset(test_mode=True)) == 4


def test_per_class_ap_is_reported_under_the_right_name():
    scenes.write_instances(quirks.SAME_AS_CLEAN["categories_out_of_id_order"])
    no_wedges = [shape for shape in scenes.SHAPES if shape[1] != 0]
    scores = score(dataset(test_mode=True), no_wedges, outfile_prefix="out/found")
    assert not [key for key in scores if "precision" in key]
    for key in ("bbox_AP", "segm_AP"):
        assert [scores[f"coco/{name}_{key}"] for name in scenes.CLASSES] == [0, 1, 1]
    written = json.loads(Path("out/found.segm.json").read_text())
    assert [(r["image_id"], r["category_id"]) for r in written[:2]] == [(1, 7), (1, 12)]


def test_classes_that_the_config_lacks_stop_the_run_unless_skipped():
    scenes.write_instances()
    with pytest.raises(DataError, match=r"not among the classes: 'block' \(4 objects\)"):
        dataset(classes=["wedge", "Block", "円盤"])
    only_blocks = dataset(classes=["block"], skip_other_classes=True)
    assert [len(only_blocks[i]["gt_bboxes"]) for i in range(3)] == [1, 1, 2]


def test_all_problems_are_reported_at_once_and_can_be_skipped():
    scenes.write_instances(
        quirks.REFUSED["size_mismatch"][0], quirks.REFUSED["unknown_category_id"][0]
    )
    with pytest.raises(DataError, match=r"(?s)2 problems.*double\.jpg.*--skip-bad.*annotation 5"):
        dataset()
    (sample,) = dataset(skip_bad=True)
    assert Path(sample["img_path"]).name == "scene_3.jpg"


@pytest.mark.parametrize("seed", range(4))
def test_any_value_anywhere_is_read_or_refused_but_never_crashes(seed):
    rng = random.Random(seed)
    junk = [
        None,
        "",
        "x",
        -1,
        1e300,
        10**400,
        True,
        [],
        {},
        [[]],
        [None],
        [[1, 2], 3],
        {"counts": []},
        "\0",
        "é" * 999,
    ]
    scenes.write_instances()
    clean = scenes.clean_coco()
    for _ in range(100):
        coco = copy.deepcopy(clean)
        section = coco[rng.choice(["images", "categories", "annotations", "annotations"])]
        position = rng.randrange(len(section))
        key = rng.choice([*section[position], None])
        if key:
            section[position][key] = rng.choice(junk)
        else:
            section[position] = rng.choice(junk)
        Path("labels.json").write_text(json.dumps(coco))
        read = read_coco(DatasetSource("labels.json", "images", masks=rng.random() < 0.7))
        assert read.issues.errors or sum(len(image.objects) for image in read.images) == 9


def test_a_holdout_is_seeded_and_disjoint(shapes):
    def names(part, seed):
        holdout = dict(part=part, share=0.3, seed=seed)
        source = DatasetSource(
            str(shapes / "train.json"), str(shapes / "images/train"), holdout=holdout
        )
        return {image.name for image in read_coco(source).images}

    assert len(names("val", 0)) == 2
    assert len(names("val", 0) | names("train", 0)) == 6
    assert not names("val", 0) & names("train", 0)
    assert len({frozenset(names("val", seed)) for seed in range(5)}) > 1


def test_only_the_tested_images_are_scored():
    scenes.write_instances()
    assert score(dataset(test_mode=True, indices=1))["coco/bbox_mAP"] == 1.0
    assert score(dataset(test_mode=True), shapes=[])["coco/segm_mAP"] == 0.0


def test_150_perfect_detections_score_1():
    shapes = [(0, 1, [5 * (i % 15), 5 * (i // 15), 4, 4]) for i in range(150)]

    def crowded(coco):
        coco["annotations"] = [
            dict(image_id=1, category_id=2, bbox=box, segmentation=[scenes.ring(1, box)])
            for *_, box in shapes
        ]

    scenes.write_instances(crowded)
    scores = score(dataset(test_mode=True), shapes)
    assert scores["coco/bbox_mAP"] == scores["coco/segm_mAP"] == 1.0
    assert score(dataset(test_mode=True), shapes[:75])["coco/bbox_mAP"] == pytest.approx(
        51 / 101, abs=1e-3
    )


@pytest.mark.parametrize("split", ["train", "val"])
def test_clean_coco_gives_mmdets_samples(shared_data, split):
    settings = dict(
        config("maskrcnn_scformer_l_1x_coco", data_root=shared_data / "coco")[
            f"{split}_dataloader"
        ].dataset
    )
    del settings["type"]
    settings.pop("_scope_", None)
    ours, original = CheckedCocoDataset(**settings), CocoDataset(**settings)
    assert [ours.get_data_info(i) for i in range(len(ours))] == [
        original.get_data_info(i) for i in range(len(original))
    ]
    for index in range(0, len(original), 12):
        samples = []
        for data in (ours, original):
            np.random.seed(index)
            samples.append(data[index])
        assert torch.equal(samples[0]["inputs"], samples[1]["inputs"])
        assert samples[0]["data_samples"].metainfo == samples[1]["data_samples"].metainfo


def test_clean_coco_gives_mmdets_scores(shared_data):
    ann_file = shared_data / "coco/annotations/instances_val2017.json"
    data = dataset(
        True,
        CocoDataset.METAINFO["classes"],
        ann_file,
        shared_data / "coco/val2017",
        test_mode=True,
    )
    metrics = [kind(str(ann_file), ["bbox", "segm"]) for kind in (CheckedCocoMetric, CocoMetric)]
    ground_truth, rng = COCO(ann_file), np.random.default_rng(0)
    for metric in metrics:
        metric.dataset_meta = data.metainfo
    for image_id, image in ground_truth.imgs.items():
        objects = ground_truth.imgToAnns[image_id] * 2
        boxes = np.array([obj["bbox"] for obj in objects]).reshape(-1, 4)
        boxes *= rng.uniform(0.93, 1.07, boxes.shape)
        labels = [
            data.cat_ids.index(obj["category_id"]) if rng.random() < 0.8 else 0 for obj in objects
        ]
        predicted = dict(
            bboxes=torch.tensor(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])).float(),
            labels=torch.tensor(labels),
            scores=torch.tensor(rng.random(len(objects)).round(1)),  # With ties.
            masks=[ground_truth.annToRLE(obj) for obj in objects],
        )
        size = (image["height"], image["width"])
        for metric in metrics:
            metric.process(
                {}, [dict(img_id=image_id, ori_shape=size, pred_instances=copy.deepcopy(predicted))]
            )
    ours, original = (metric.evaluate(len(data)) for metric in metrics)
    assert ours == original
    assert 0.05 < ours["coco/bbox_mAP"] < 0.9


def test_an_image_too_large_is_refused_from_its_header():
    def huge(path):
        Image.new("1", (20_000, 14_000)).save(path)

    scenes.write_instances(quirks.image(1, "huge.png", huge))
    with pytest.raises(DataError, match=r"over 268,435,456 pixels: huge\.png \(20000x14000\)"):
        dataset()


def test_a_class_of_crowd_regions_only_is_reported():
    scenes.write_instances(*(quirks.one("annotations", number, iscrowd=1) for number in (3, 4)))
    (note,) = read_coco(DatasetSource("labels.json", "images")).issues.notes
    assert "'円盤'" in note
    assert "--crowd-as-objects" in note


def test_boxes_alone_may_exceed_their_masks_and_may_be_rotated():
    rotated = quirks.one("annotations", 1, segmentation=[], attributes=dict(rotation=90.0))
    scenes.write_instances(rotated, quirks.one("annotations", 2, bbox=[0, 0, 80, 56]))
    read = read_coco(DatasetSource("labels.json", "images", masks=False))
    first, second, _ = read.images[0].objects
    assert first.box == pytest.approx([9, 1, 14, 24])
    assert second.box == [0, 0, 80, 56]
    assert not read.issues.errors
    assert len(read.issues.notes) == 2


def test_skip_bad_leaves_out_a_corrupt_image():
    def scrambled(path):
        scenes.scene(0).save(path)
        whole = path.read_bytes()
        path.write_bytes(whole[:60] + bytes(40) + whole[100:])

    scenes.write_instances(quirks.image(1, "broken.png", scrambled))
    assert len(dataset(skip_bad=True)) == 2
