"""Data on which a plan, a count or a score could be silently wrong."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmengine.registry import MODELS, DefaultScope
from PIL import Image, ImageDraw

import mmscformer
from mmscformer.apis.init.data_rules import choose_flip
from mmscformer.cli import main
from mmscformer.data.classes import parse_class_names
from mmscformer.data.formats.reader import read_coco
from mmscformer.data.source import DatasetSource
from mmscformer.det.metric import CheckedCocoMetric
from mmscformer.engine.datasets import build_dataset
from mmscformer.errors import ConfigError, DataError

from ..det import quirks
from ..helpers import TINY_BACKBONE
from . import scenes
from .test_planning import FEW_OBJECTS, init, instances, regions

BRIEFLY = TINY_BACKBONE | {"train_cfg.max_iters": 2, "report": False}


def built(cfg, split="train"):
    with DefaultScope.overwrite_default_scope(cfg.default_scope):
        return build_dataset(cfg[f"{split}_dataloader"].dataset)


def names_in(cfg, split):
    dataset = built(cfg, split)
    return {Path(dataset.get_data_info(i)["img_path"]).name for i in range(len(dataset))}


def notes_on(data, **options):
    written = mmscformer.init_config("mine.py", data, timing=False, force=True, **options)
    return "\n".join(written.notes)


@pytest.mark.parametrize(
    ("names", "flips"),
    [
        ("left_corner right_corner", False),
        ("car TurnLeft", False),
        ("lung_L lung_R", False),
        ("leftlung heart", False),
        ("Pfeil-rechts", False),
        ("左手 頭", False),
        ("0 1 2 3 4 5", False),
        ("bright cleft upright copyright leftover", True),
        ("size_l size_m", True),
    ],
)
def test_names_that_suggest_sides(names, flips):
    assert choose_flip(names.split(), None)[0] == flips


@pytest.mark.parametrize(("flags", "sides"), [("", {0}), ("--flip", {0, 1})])
def test_a_left_class_stays_on_the_left(capsys, flags, sides):
    scenes.write_instances(quirks.one("categories", 2, name="left"))
    files = "--train-ann labels.json --train-images images --no-pretrained --no-timing"
    assert main(f"init boxes {files} -o a.py {flags}".split()) == 0
    assert ("not mirrored" in capsys.readouterr().out) == (not flags)
    dataset = built(mmscformer.load_config("a.py"))
    np.random.seed(0)
    assert {bool(dataset[0]["data_samples"].get("flip")) for _ in range(12)} == sides


def one_object_images(names, labels=None, size=(32, 32), box=(4, 4, 16, 16)):
    """Write a distinct image with one object for each name."""
    Path("images").mkdir(exist_ok=True)
    for number, name in enumerate(names):
        Image.new("L", size, number).save(f"images/{name}")
    labels = labels or [0] * len(names)
    coco = dict(
        images=[dict(id=i, file_name=name) for i, name in enumerate(names)],
        annotations=[dict(image_id=i, category_id=c, bbox=box) for i, c in enumerate(labels)],
        categories=[dict(id=label, name=f"kind{label}") for label in sorted(set(labels))],
    )
    Path("labels.json").write_text(json.dumps(coco))
    return mmscformer.DetectionData(train_ann="labels.json", train_images="images", masks=False)


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_stay_in_one_split(seed):
    names = [f"{photo}_jpg.rf.{copy:032x}.png" for photo in "abcdefgh" for copy in range(3)]
    data = one_object_images([*names, *(f"{photo} (copy).png" for photo in "abcdefgh")])
    for photo in "abcdefgh":
        shutil.copy(f"images/{photo}_jpg.rf.{1:032x}.png", f"images/{photo} (copy).png")
    cfg, _ = init(data, seed=seed)
    train, val = ({name[0] for name in names_in(cfg, split)} for split in ("train", "val"))
    assert val
    assert not train & val
    assert len(train | val) == 8


@pytest.mark.parametrize("seed", range(3))
def test_a_class_of_one_image_trains(seed):
    data = one_object_images([f"{i}.png" for i in range(10)], [0, 0, 0, *range(1, 8)])
    assert "no validation image" in notes_on(data, seed=seed)
    cfg = mmscformer.load_config("mine.py")
    assert names_in(cfg, "val") < {"0.png", "1.png", "2.png"}
    assert {f"{i}.png" for i in range(3, 10)} < names_in(cfg, "train")


def test_with_nothing_to_hold_out_all_images_train_and_a_note_says_so():
    assert "says nothing about new ones" in notes_on(
        one_object_images(["a.png", "b.png"], labels=[0, 1])
    )
    assert len(names_in(mmscformer.load_config("mine.py"), "train")) == 2


def test_identical_files_in_both_splits_are_left_out_of_the_score():
    scenes.write_semantic()
    shutil.copytree("images", "others")
    Image.new("RGB", scenes.SIZES[1]).save("others/scene_2.jpg")
    folders = dict(train_images="images", val_images="others", train_masks="masks")
    notes = notes_on(mmscformer.SegmentationData(**folders, val_masks="masks"))
    assert "2 of the 3 validation images" in notes
    assert names_in(mmscformer.load_config("mine.py"), "val") == {"scene_2.jpg"}


def first_object(**values):
    scenes.write_instances(quirks.one("annotations", 1, **values))
    coco = read_coco(DatasetSource("labels.json", "images"))
    return coco.images[0].objects[0], "\n".join(coco.issues.notes)


@pytest.mark.parametrize(("stated", "used"), [(4480, 336), (0.075, 336), (84, 336), (330, 330)])
def test_an_area_that_cannot_be_the_objects_is_computed(stated, used):
    found, notes = first_object(area=stated)
    assert (found.area, "areas that cannot be" in notes) == (used, stated != used)


@pytest.mark.parametrize(("area", "phrase"), [(336 - 96, "it is a hole"), (336, "format fills")])
def test_the_area_tells_whether_an_inner_ring_is_a_hole(area, phrase):
    rings = [scenes.ring(1, box) for box in ([4, 6, 24, 14], [8, 9, 12, 8])]
    _, notes = first_object(segmentation=rings, area=area)
    cfg, _ = init(mmscformer.DetectionData(train_ann="labels.json", train_images="images"))
    cfg.val_dataloader.dataset.holdout = None
    assert built(cfg, "val")[0]["data_samples"].gt_instances.masks.areas[0] == area
    assert phrase in notes


def test_boxes_are_not_called_corners_against_their_polygons():
    scenes.write_instances(quirks.edit_all("annotations", lambda *_: dict(bbox=[40, 40, 55, 55])))
    (error,) = read_coco(DatasetSource("labels.json", "images", masks=False)).issues.errors
    assert "--boxes-from-masks" in error
    assert "x1" not in error
    scenes.write_instances(quirks.corner_boxes)
    assert "x1" in read_coco(DatasetSource("labels.json", "images", masks=False)).issues.errors[0]


def test_dropped_objects_are_counted_and_never_learnt_as_background():
    def dropping(*numbers):
        return instances(*(quirks.one("annotations", n, segmentation=[[1, 2]]) for n in numbers))

    with pytest.raises(DataError, match=r"3 of the 9 objects.*init boxes"):
        init(dropping(1, 2, 3))
    cfg, choices = init(dropping(1, 4), seed=1)
    assert "ignored or left out" in choices
    dropping(1, 2, 3)
    cfg.train_dataloader.dataset.holdout = None
    assert names_in(cfg, "train") == {"scene_2.jpg", "scene_3.jpg"}


def test_a_step_on_images_without_objects(dummy_starter):
    cfg, _ = init(instances(quirks.blank_image), arch="xxs", size=64)
    options = {"train_dataloader.dataset.holdout": None, "+train_dataloader.dataset.indices": [3]}
    runner = mmscformer.train(cfg, cfg_options=FEW_OBJECTS | options | {"train_cfg.max_iters": 1})
    losses = {
        k: runner.message_hub.get_scalar(f"train/loss_{k}").current() for k in ("cls", "mask")
    }
    assert losses["cls"] > 0
    assert losses["mask"] == 0


def test_a_repeated_flag_drops_no_data(capsys):
    with pytest.raises(SystemExit):
        main(["init", "boxes", "--train-ann", "a.json", "--train-ann", "b.json", "-o", "a.py"])
    assert "--train-ann is given twice" in capsys.readouterr().err


@pytest.mark.parametrize("ignore_keys", [None, ["coco_source"]])
def test_several_files_with_the_same_ids_are_scored_together(ignore_keys):
    cfg, _ = init(instances())
    first = {**cfg.val_dataloader.dataset, "holdout": None}
    shutil.copytree("images", "more")
    scenes.write_instances(
        quirks.edit_all("annotations", lambda *_: dict(category_id=1)), name="b.json"
    )
    parts = [first, {**first, "ann_file": "b.json", "data_prefix": dict(img="more")}]
    cfg.val_dataloader.dataset = dict(type="ConcatDataset", datasets=parts, ignore_keys=ignore_keys)
    dataset, metric = built(cfg, "val"), CheckedCocoMetric()
    metric.dataset_meta = dataset.metainfo
    for index in range(6):
        sample = dataset[index]["data_samples"].to_dict()
        truth = sample["gt_instances"]
        perfect = dict(bboxes=truth["bboxes"].tensor, labels=truth["labels"], scores=torch.ones(3))
        metric.process({}, [{**sample, "pred_instances": perfect}])
    if ignore_keys:
        with pytest.raises(ConfigError, match="ConcatDataset"):
            metric.evaluate(6)
    else:
        assert metric.evaluate(6)["coco/bbox_mAP"] == 1
        assert len(metric.truth.images) == 6


@pytest.mark.parametrize(("width", "long_side"), [(2, 2400), (40, 640)])
def test_thin_lines_are_taken_at_full_size(width, long_side):
    for folder, number in [(folder, n) for folder in ("images", "masks") for n in range(2)]:
        Path(folder).mkdir(exist_ok=True)
        image = Image.new("L", (2400, 400))
        ImageDraw.Draw(image).line((0, 100 + number, 2400, 300), 1, width)
        image.save(f"{folder}/{number}.png")
    data = mmscformer.SegmentationData(data=".")
    assert ("'foreground' would vanish" in notes_on(data, device="cpu")) == (width == 2)
    cfg = mmscformer.load_config("mine.py")
    assert (cfg.scale[0], cfg.model.test_cfg.mode == "slide") == (long_side, width == 2)
    assert ("may vanish" in notes_on(data, size=640)) == (width == 2)


@pytest.mark.parametrize(
    ("box", "long_side", "phrase"),
    [
        ((9, 9, 10, 10), 2560, "training takes crops"),
        ((9, 9, 60, 4), 3000, "training takes crops"),
        ((9, 9, 600, 9), 2560, "training takes crops"),
    ],
)
def test_small_and_thin_objects(box, long_side, phrase):
    data = one_object_images(["a.png", "b.png"], size=(3000, 300), box=box)
    assert phrase in notes_on(data, device="cpu", pretrained=False)
    cfg = mmscformer.load_config("mine.py")
    assert (cfg.scale[0], "crop" in cfg) == (long_side, True)


def test_a_size_that_loses_small_objects_is_pointed_out():
    data = one_object_images(["a.png", "b.png"], size=(3000, 300), box=(9, 9, 16, 16))
    assert "2 thick, and will be missed" in notes_on(data, size=640, pretrained=False)


def test_class_weights_skip_ignored_pixels():
    cfg, _ = init(regions(), pretrained=False)
    scores, labels = torch.randn(2, 3, 4, 4), torch.tensor([0, 1, 2, 255]).repeat(2, 4, 1)
    loss = MODELS.build(dict(type="mmseg.CrossEntropyLoss", class_weight=[0.2, 1.0, 3.0]))
    expected = F.cross_entropy(scores, labels, torch.tensor([0.2, 1, 3]), ignore_index=255)
    torch.testing.assert_close(loss(scores, labels, ignore_index=255), expected)
    cfg.model.decode_head.loss_decode.class_weight = [1, 2]
    with pytest.raises(ConfigError, match=r"class_weight has 2 numbers\. Give 4"):
        mmscformer.train(cfg)


def test_mosaic_with_masks_is_refused_and_its_remedy_trains():
    cfg, _ = init(instances(), pretrained=False, size=64)
    plain = cfg.train_dataloader.dataset
    loading, rest, mosaic = plain.pipeline[:2], plain.pipeline[2:], dict(img_scale=(64, 64))
    cfg.train_dataloader.dataset = dict(
        type="MultiImageMixDataset",
        dataset={**plain, "pipeline": loading},
        pipeline=[dict(type="Mosaic", **mosaic), *rest],
    )
    with pytest.raises(ConfigError, match=r"Mosaic does not support masks.*CachedMosaic"):
        mmscformer.train(cfg)
    steps = [*loading, dict(type="CachedMosaic", **mosaic), *rest]
    cfg.train_dataloader.dataset = {**plain, "pipeline": steps}
    options = BRIEFLY | FEW_OBJECTS | {"train_dataloader.batch_size": 4}
    assert mmscformer.train(cfg, cfg_options=options).iter == 2


@pytest.mark.parametrize(
    "typed",
    [
        ["café,", "road"],
        ["café,road"],
        ["café", ",", "road"],
        ["\ufeffcafe\u0301\r", "road\r"],
        ["café\r\nroad\r\n"],
    ],
)
def test_class_names_as_they_are_typed(typed):
    assert parse_class_names(typed) == ["café", "road"]


def test_two_spellings_of_one_name_are_not_two_classes():
    with pytest.raises(ConfigError, match="repeat"):
        parse_class_names(["café", unicodedata.normalize("NFD", "café")])


@pytest.mark.parametrize(
    ("stored", "flags"),
    [
        ([0, 1, 2, 11], "--ignore 11"),
        ([0, 1, 2, 3], "--ignore 3 --classes a b c"),
        ([1, 2, 3, 0], "--ignore 0"),
        ([0, 2, 3, 1], "--ignore 1 --classes a b c"),
        ([0, 100, 255, 7], "--ignore 7 --values 0 100 255"),
        (scenes.PALETTE, "--ignore 50,90,220 --palette 0,0,0 220,60,50 50,170,80"),
    ],
)
def test_an_ignored_value_is_no_class(stored, flags):
    scenes.write_semantic(lambda labels: Image.fromarray(np.array(stored, np.uint8)[labels]))
    assert main(f"init semantic --data . -o a.py --no-timing {flags}".split()) == 0
    cfg = mmscformer.load_config("a.py")
    cfg.val_dataloader.dataset.holdout = None
    labels = built(cfg, "val")[0]["data_samples"].gt_sem_seg.data[0]
    assert np.array_equal(labels, np.array([0, 1, 2, 255])[scenes.label_map(0)])
    assert len(cfg.classes) == 3


def test_a_void_label_leads_to_its_flag_and_its_name_shifts_no_class(capsys):
    scenes.write_semantic()
    for flags, phrase in (("a b c", "--ignore"), ("void a b c --ignore 0", "leave its name out")):
        assert main(f"init semantic --data . -o a.py --classes {flags}".split()) == 1
        assert phrase in capsys.readouterr().err
