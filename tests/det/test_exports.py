"""YOLO, VOC, LabelMe and COCO exports, as they are downloaded."""

import base64
import io
import json
import math
import random
import re
import shutil
from pathlib import Path

import pytest
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image

import mmscformer
from mmscformer.cli import main
from mmscformer.data.formats.reader import read_coco
from mmscformer.data.formats.registry import find_splits
from mmscformer.errors import DataError

from ..user_data import scenes
from .exports import NAMES, edit, labelme, put, voc, yolo
from .test_reading import score

EXPECTED = [(image, scenes.CLASSES[label], box) for image, label, box in scenes.SHAPES]


def read(data="set", masks=False, split="train", **options):
    return read_coco(find_splits(Path(data).absolute(), masks=masks, **options)[split])


def objects_of(coco):
    assert coco.issues.errors == []
    return [
        (number, coco.classes[obj.label], [round(value, 3) for value in obj.box])
        for number, image in enumerate(coco.images)
        for obj in image.objects
    ]


def notes_of(coco):
    return "\n".join(coco.issues.notes)


def with_yaml(text="train: train/images\n" + NAMES, **folders):
    yolo(**folders)
    put("set/data.yaml", text)


def edited(write, pattern, change):
    return lambda: (write(), edit(pattern, change))


def yolo_lines(change):
    return edited(with_yaml, "set/train/labels/*", change)


def xml(change):
    return edited(voc, "set/*/*.xml", change)


def listed_images():
    yolo("set/obj", "set/obj")
    put("set/obj.names", "wedge\r\nblock\r\n円盤\r\n\r\n")
    put("set/train.txt", "".join(f"C:\\gone\\data\\obj\\scene_{i}.jpg\r\n" for i in (1, 2, 3)))


def renamed(write, pattern, name):
    def export():
        write()
        for path in list(Path().glob(pattern)):
            path.rename(path.with_name(name.format(path.stem)))

    return export


def coco(file, images):
    scenes.draw_images(images)
    put(file, json.dumps(scenes.clean_coco()))


SAME = {
    "yolo": with_yaml,
    "yolo_polygons": lambda: with_yaml(polygons=True),
    "roboflow_paths": lambda: with_yaml("train: ../train/images\ntest: ../test/images\n" + NAMES),
    "windows_path": lambda: with_yaml("path: C:\\me\\set\ntrain: train\\images\n" + NAMES),
    "stale_parent": lambda: with_yaml("train: /content/old/train/images/\nval:\n" + NAMES),
    "split_folder": lambda: with_yaml("train: [train]\ndownload: http://127.0.0.1:1/\n" + NAMES),
    "images_first": lambda: with_yaml(
        "train: images/train\nval: images/train\n" + NAMES,
        images="set/images/train",
        labels="set/labels/train",
    ),
    "names_by_number": lambda: with_yaml(
        "train: train/images\nnc: 80\nnames:\n  2: 円盤\n  0: wedge\n  1: block"
    ),
    "yaml_with_a_bom": lambda: with_yaml(("train: train/images\r\n" + NAMES).encode("utf-8-sig")),
    "classes_among_labels": lambda: (
        yolo("set/images", "set/labels"),
        put("set/labels/classes.txt", "\ufeffwedge\nblock\n円盤"),
    ),
    "darknet": listed_images,
    "notepad": yolo_lines(lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n").rstrip()),
    "tabs_and_floats": yolo_lines(lambda text: re.sub(r"(?m)^(\d) ", r"\1.0\t", text)),
    "repeated_and_flat": yolo_lines(lambda text: text * 2 + "0 0.5 0.5 0 0.1"),
    "poses": yolo_lines(lambda text: text.replace("\n", " 0.5 0.5 2 0 0 0\n")),
    "declared_poses": lambda: (
        with_yaml("train: train/images\nkpt_shape: [1, 2]\n" + NAMES),
        edit("set/train/labels/*", lambda text: text.replace("\n", " 0.1 0.9\n")),
    ),
    "upper_case_labels": renamed(with_yaml, "set/train/labels/*", "{}.TXT"),
    "voc": voc,
    "voc_beside": lambda: voc("set/train", "set/train"),
    "voc_from_1": xml(
        lambda text: re.sub(r"min>(\d+)", lambda m: f"min>{int(m[1]) + 1}", text).replace(
            "<size>", "<source><database>The VOC2007 Database</database></source><size>"
        )
    ),
    "voc_floats_and_spaces": xml(lambda text: re.sub(r">(\d+)</([xy])", r"> \1.0\n</\2", text)),
    "voc_no_size": xml(lambda text: re.sub(r"(width|height)>\d+", r"\1>0", text)),
    "voc_stale_name": xml(lambda text: re.sub(r"scene_\d", "scene_1", text)),
    "voc_other_stem": renamed(xml(lambda text: text.replace(".jpg", "")), "set/*/*.xml", "x{}.xml"),
    "voc_two_suffixes": renamed(voc, "set/*/*.xml", "{}.JPG.xml"),
    "voc_nested_names": xml(
        lambda text: text.replace("<difficult>0", "<difficult>").replace(
            "<object>", "<object><part><name>x</name><bndbox><xmin>1</xmin></bndbox></part>"
        )
    ),
    "voc_beside_masks": lambda: (voc(), scenes.draw_images("set/SegmentationClass")),
    "voc_in_utf16": xml(lambda text: text.encode("utf-16")),
    "labelme": labelme,
    "labelme_apart": lambda: labelme(
        lambda c: c.update(imagePath="..\\images\\" + c["imagePath"], imageData="AAAA"),
        "set/images",
        "set/labels",
    ),
    "labelme_extras": lambda: (
        labelme(
            lambda c: c["shapes"].extend(
                dict(label=label, points=[[1, 1], [9, 9]], shape_type=kind)
                for label, kind in (("edge", "line"), ("_background_", "rectangle"))
            )
        ),
        labelme(labels="set/.ipynb_checkpoints"),
        put("set/settings.json", "{}"),
    ),
    "coco_roboflow": lambda: coco("set/train/_annotations.coco.json", "set/train"),
    "coco_cvat": lambda: coco("set/annotations/instances_default.json", "set/images/default"),
}


@pytest.mark.parametrize("name", SAME)
def test_an_export_gives_the_drawn_objects(name):
    SAME[name]()
    assert objects_of(read()) == EXPECTED


REFUSED = {
    "beyond_names": (yolo_lines(lambda t: t + "3 .5 .5 .1 .1"), r"scene_1\.txt line 4 \(class 3"),
    "decimal_commas": (yolo_lines(lambda t: t.replace(".", ",")), r"scene_1.txt \(line 1.*point"),
    "confidences": (yolo_lines(lambda t: t.replace("\n", " 0.9\n")), "without a confidence"),
    "pixels": (yolo_lines(lambda t: "0 30 20 10 10"), r"not from 0 to 1: \S+ line 1"),
    "utf16_lines": (yolo_lines(lambda t: t.encode("utf-16")), "not UTF-8"),
    "lost_split": (
        lambda: with_yaml("train: train/images\nval: valid/images\n" + NAMES),
        "missing: val: valid/images",
    ),
    "bad_yaml": (lambda: with_yaml('path: "C:\\Users"\n' + NAMES), "data.yaml.*line 1"),
    "lost_listed": (edited(listed_images, "set/train.txt", lambda t: t + "x.jpg"), "x.jpg in"),
    "two_name_files": (lambda: (listed_images(), put("set/classes.txt", "a")), "differently"),
    "cut_xml": (xml(lambda t: t[:-20]), r"malformed XML files: Annotations/scene_1\.xml"),
    "no_corner": (xml(lambda t: t.replace("xmax", "x_max")), "object 1 .bndbox's xmax"),
    "resized": (xml(lambda t: t.replace("width>80", "width>160")), "size differs"),
    "no_image": (lambda: (voc(), Path("set/JPEGImages/scene_2.jpg").unlink()), r"scene_2\.xml"),
    "two_images": (lambda: (voc("set/new"), scenes.draw_images("set/old")), "several images"),
    "yaml_in_utf16": (lambda: with_yaml(NAMES.encode("utf-16")), r"data\.yaml.*as UTF-8"),
    "bad_shape": (lambda: labelme(lambda c: c["shapes"][1].pop("points")), r"shape 2 \(no 'points"),
    "two_formats": (lambda: (voc(), labelme()), r"--format voc\|labelme"),
    "no_labels": (lambda: scenes.draw_images("set/cats"), "3 images, and no labels"),
    "two_coco_files": (
        lambda: [coco(f"set/{name}.json", "set") for name in "ab"],
        r"several COCO files.*a\.json, b\.json",
    ),
    "cut_coco": (lambda: put("set/result.json", '{"images": ['), "not complete JSON"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_faulty_export_is_refused_by_its_cause(name):
    write, message = REFUSED[name]
    write()
    with pytest.raises(DataError, match=message):
        mmscformer.init_config("a.py", mmscformer.DetectionData(data="set", masks=False))


@pytest.mark.parametrize(
    ("write", "pattern"),
    [(with_yaml, "*.txt"), (with_yaml, "*.yaml"), (voc, "*.xml"), (labelme, "*.json")],
)
def test_damaged_files_are_read_or_refused_but_never_crash(write, pattern):
    write()
    rng, path = random.Random(0), min(Path("set").rglob(pattern))
    words = re.split(r"([^\w.]+)", path.read_text("utf-8"))
    junk = ["", "-1", "1e999", "nan", "null", "[]", "{}", '"x"', "\0", "9" * 400, "\n", "1e30"]
    outcomes = set()
    for _ in range(150):
        position = rng.randrange(len(words))
        put(path, "".join([*words[:position], rng.choice(junk), *words[position + 1 :]]))
        try:
            outcomes.add(bool(read().issues.errors))
        except DataError:
            outcomes.add(True)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "write",
    [
        lambda split: yolo(f"set/{split}/images", f"set/{split}/labels"),
        lambda split: voc(f"set/images/{split}", f"set/labels/{split}"),
        lambda split: labelme(images=f"set/{split}", labels=f"set/{split}"),
        lambda split: coco(f"set/{split}/_annotations.coco.json", f"set/{split}"),
        lambda split: coco(f"set/annotations/instances_{split}2017.json", f"set/{split}2017"),
    ],
)
def test_splits_that_name_their_images_alike_keep_their_own(write):
    for split in ("train", "valid", "test"):
        write(split)
    for split in ("train", "val"):
        paths = [Path(image.path).relative_to(Path.cwd()) for image in read(split=split).images]
        assert len(paths) == 3
        assert all(split in str(path) for path in paths)


def test_a_path_that_exists_wins_and_a_stale_one_is_found_beside_the_yaml():
    with_yaml(f"path: {Path.cwd()}/set\ntrain: train/images\nval: val/images\n" + NAMES)
    yolo("set/valid/images", "set/valid/labels")
    shutil.copytree("set", "copy")
    original = read("copy/data.yaml")
    assert "set/train" in original.images[0].path
    assert "copy/train" in notes_of(original)
    shutil.rmtree("set")
    assert "copy/train" in read("copy/data.yaml").images[0].path
    assert "copy/valid" in read("copy", split="val").images[0].path


def test_yolo_counts_empty_and_missing_files_apart_and_keeps_names_as_text():
    with_yaml("train: train/images\nnames: [no, 1.10, 'null']")
    put("set/train/labels/scene_1.txt", "")
    Path("set/train/labels/scene_2.txt").rename("set/train/labels/scene_9.txt")
    found = read()
    assert found.classes == ["no", "1.10", "null"]
    assert [len(image.objects) for image in found.images] == [0, 0, 3]
    for pattern in (r"empty label file: \S+_1", r"no label file: \S+_2", r"an image: \S+_9"):
        assert re.search(pattern, notes_of(found))


def test_yolo_masks_and_numbered_classes():
    yolo(polygons=True)
    assert read(masks=True).classes == ["class_0", "class_1", "class_2"]
    assert objects_of(read(masks=True, classes=scenes.CLASSES)) == EXPECTED
    edit("set/train/labels/scene_1.txt", lambda text: text + "0 .5 .5 .1 .1")
    assert "missing: train/labels/scene_1.txt line 4" in read(masks=True).issues.errors[0]
    assert len(read(masks=True, skip_bad=True).images) == 2


def test_voc_splits_and_difficult_objects():
    voc()
    edit("set/*/scene_1.xml", lambda text: text.replace("difficult>0", "difficult>1", 1))
    put("set/ImageSets/Main/trainval.txt", "scene_1\r\nscene_2\r\nscene_3")
    put("set/ImageSets/Main/val.txt", "scene_2.jpg\n")
    train, val = read(), read(split="val")
    assert [Path(image.name).stem for image in train.images] == ["scene_1", "scene_3"]
    assert [Path(image.name).stem for image in val.images] == ["scene_2"]
    assert [obj.is_crowd for obj in train.images[0].objects] == [True, False, False]


def test_labelme_circles_masks_and_groups():
    patch = io.BytesIO()
    Image.new("1", (5, 3), 1).save(patch, "PNG")
    pasted = dict(shape_type="mask", mask=base64.b64encode(patch.getvalue()).decode())
    shapes = [
        dict(label="a", shape_type="circle", points=[[25, 25], [37, 41]]),
        dict(label="a", points=[[2.5, 4], [6.5, 6]], group_id=0, **pasted),
        dict(label="a", shape_type="rectangle", points=[[20, 20], [10, 10]], group_id=0),
        dict(
            label="b", shape_type="rectangle", points=[[0, 0], [4, 0], [4, 4], [0, 4]], group_id=0
        ),
    ]
    labelme(lambda contents: contents.update(shapes=shapes))
    circle, joined, other = read(masks=True).images[0].objects
    assert circle.box == pytest.approx([5, 5, 40, 40])
    assert circle.area == pytest.approx(math.pi * 20**2, rel=0.01)
    assert (joined.box, joined.area, other.area) == ([2, 4, 18, 16], 15 + 100, 16)


def test_a_detection_in_an_ignored_region_costs_nothing():
    def scored(*regions):
        labelme(lambda contents: contents["shapes"].extend(regions))
        settings = dict(ann_file="set", label_format="labelme", test_mode=True)
        settings |= dict(type="CheckedCocoDataset", metainfo=dict(classes=scenes.CLASSES))
        with DefaultScope.overwrite_default_scope("mmdet"):
            return score(DATASETS.build(settings), [(0, 2, [2, 40, 8, 8]), *scenes.SHAPES])

    region = dict(label="__ignore__", shape_type="rectangle", points=[[0, 36], [20, 56]])
    assert scored()["coco/segm_mAP"] < scored(region)["coco/segm_mAP"] == 1


def test_a_corrected_label_counts_at_the_next_run_and_nothing_is_written(capsys):
    with_yaml()
    before = sorted(Path("set").rglob("*"))
    assert main(["init", "boxes", "--data", "set/data.yaml", "-o", "a.py", "--no-timing"]) == 0
    assert "YOLO labels" in capsys.readouterr().out

    def counts(**options):
        surveys = mmscformer.check_data("a.py", **options).surveys.values()
        return [sum(survey.counts["objects"][label] for survey in surveys) for label in range(3)]

    assert counts() == [3, 4, 2]
    assert sorted(Path("set").rglob("*")) == before
    edit("set/train/labels/scene_1.txt", lambda text: "0" + text[1:])
    Path("set").rename("moved")
    assert counts(data_root="moved") == [4, 3, 2]


def test_a_yaml_file_is_not_called_malformed_json(capsys):
    with_yaml()
    files = ["--train-ann", "set/data.yaml", "--train-images", "set"]
    assert main(["init", "boxes", *files, "-o", "a.py"]) == 1
    assert "as --data" in capsys.readouterr().err


def test_real_exports(shared_data):
    """The objects that are read must match counts of the files' lines and tags."""
    aquarium = read(shared_data / "aquarium", split="val")
    texts = [path.read_text() for path in (shared_data / "aquarium/valid/labels").iterdir()]
    assert (len(aquarium.images), aquarium.classes[0]) == (127, "fish")
    assert len(objects_of(aquarium)) == sum(len(text.split()) // 5 for text in texts)

    bccd = read(shared_data / "bccd")
    names = (shared_data / "bccd/ImageSets/Main/train.txt").read_text().split()
    texts = [(shared_data / f"bccd/Annotations/{name}.xml").read_text() for name in names]
    assert (len(bccd.images), bccd.classes) == (205, ["Platelets", "RBC", "WBC"])
    whites = sum(name == "WBC" for _, name, _ in objects_of(bccd))
    assert whites == sum(text.count(">WBC<") for text in texts)

    photo = read(shared_data / "labelme/instances", masks=True).images[0]
    assert (len(photo.objects), len(photo.ignored)) == (3, 1)
    primitives = objects_of(read(shared_data / "labelme/primitives", masks=True))
    assert len(primitives) == 5
    assert primitives[-1][1:] == ("octagon", [417, 305, 100, 100])
