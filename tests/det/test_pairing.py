"""What an export's files state wins over any guess, in every format."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from mmscformer.data import pairing
from mmscformer.data.formats.reader import read_coco
from mmscformer.data.source import DatasetSource
from mmscformer.det.metric import run_coco_eval, summarize_ap
from mmscformer.errors import DataError

from ..user_data import scenes
from .exports import NAMES, edit, labelme, put, shapes_of, voc, yolo
from .test_exports import EXPECTED, notes_of, objects_of, read, with_yaml


def errors_of(data="set", **options):
    try:
        return "\n".join(read(data, **options).issues.errors)
    except DataError as error:
        return str(error)


def rename(pattern, change):
    for path in sorted(Path().glob(pattern)):
        path.rename(path.with_name(change(path.name)))


def test_ultralytics_datasets_folder():
    yolo("datasets/pets/images/train", "datasets/pets/labels/train")
    put("project/pets.yaml", "path: pets\ntrain: images/train\n" + NAMES)
    assert objects_of(read("project/pets.yaml")) == EXPECTED


def test_a_test_folder_that_the_yaml_omits_can_be_read():
    with_yaml()
    yolo("set/test/images", "set/test/labels")
    assert objects_of(read(split="test")) == EXPECTED


@pytest.mark.parametrize("name", ["data.yaml", "pets.yaml", "config.yml"])
def test_a_broken_yaml_is_reported_whatever_its_name(name):
    yolo()
    put(f"set/{name}", 'path: "C:\\Users"\ntrain: train/images\n' + NAMES)
    assert f"{name}: while scanning" in errors_of()


def test_a_classes_file_that_contradicts_the_yaml_is_named():
    with_yaml()
    put("set/train/labels/classes.txt", "block\nwedge\n")
    assert "data.yaml and train/labels/classes.txt" in errors_of()


def test_four_corners_near_the_middle_are_no_pose():
    with_yaml()
    edit("set/train/labels/*", lambda _: "0 .5 .5 .6 .5 .6 .6 .5 .6\n")
    assert objects_of(read())[0] == (0, "wedge", [40, 28, 8, 5.6])


@pytest.mark.parametrize("prefix", ["license_plate_", "readme_", "classes", "train"])
def test_a_text_file_named_like_an_image_is_its_labels(prefix):
    with_yaml()
    rename("set/train/*/*", lambda name: prefix + name)
    assert objects_of(read()) == EXPECTED


@pytest.mark.parametrize("write", [yolo, voc, labelme])
def test_clips_that_reuse_frame_names_keep_their_own_labels(write):
    for clip in "ab":
        write(images=f"set/images/{clip}", labels=f"set/labels/{clip}")
    put("set/classes.txt", "\n".join(scenes.CLASSES))
    next(Path("set/labels/b").glob("scene_1.*")).unlink()
    counts = {image.name: len(image.objects) for image in read().images}
    assert counts["images/a/scene_1.jpg"] == counts["images/b/scene_2.jpg"] == 3
    assert not counts.get("images/b/scene_1.jpg")


def test_pairing_does_linear_work(monkeypatch):
    calls, keys_of = [], pairing._image_keys
    monkeypatch.setattr(pairing, "_image_keys", lambda image: calls.append(1) or keys_of(image))
    images = [f"images/clip{clip}/frame.jpg" for clip in range(500)]
    labels = [f"labels/clip{clip}/frame.txt" for clip in range(500)]
    pairs = pairing.pair_files(labels, pairing.ImageFinder(images))
    assert pairs.label_of == dict(zip(images, labels, strict=True))
    assert len(calls) == len(images)


def test_renamed_label_files_are_an_error_and_not_background():
    with_yaml()
    rename("set/train/images/*", lambda name: name.replace("_", "#"))
    assert "3 label files" in errors_of()


def test_label_studios_prefix_is_skipped():
    with_yaml()
    rename("set/train/labels/*", lambda name: f"0a1b2c3d-{name}")
    assert objects_of(read()) == EXPECTED


@pytest.mark.parametrize("write", [lambda: with_yaml(NAMES), voc, labelme])
@pytest.mark.parametrize(
    "names", ["train val", "autosplit_train autosplit_val", "Train Validation"]
)
def test_the_users_lists_make_the_splits(write, names):
    write()
    for name, lines in zip(names.split(), ["scene_1.jpg\r\nscene_3\r\n", "scene_2"], strict=True):
        put(f"set/{name}.txt", lines)
    found = [[Path(i.name).stem for i in read(split=split).images] for split in ("train", "val")]
    assert found == [["scene_1", "scene_3"], ["scene_2"]]


def test_lists_split_one_coco_file():
    scenes.write_instances()
    put("train.txt", "images/scene_1.jpg\nimages/scene_3.jpg")
    put("val.txt", "images/scene_2.jpg")
    assert [image.name for image in read(".", split="val").images] == ["scene_2.jpg"]


def csv_rows(separator, corners):
    for image, label, (x, y, w, h) in scenes.SHAPES:
        box = (x, y, x + w, y + h) if corners else (x, y, w, h)
        yield separator.join(map(str, [f"scene_{image + 1}.jpg", scenes.CLASSES[label], *box]))


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
@pytest.mark.parametrize("header", ["filename class xmin ymin xmax ymax", "Image Label x y w h"])
def test_boxes_in_csv(separator, header):
    scenes.draw_images("set/images")
    rows = [separator.join(header.split()), *csv_rows(separator, "xmax" in header)]
    put("set/boxes.csv", "\r\n".join(rows).encode("utf-8-sig"))
    assert objects_of(read()) == EXPECTED


def test_cvats_xml():
    scenes.draw_images("set/images")
    elements = []
    for image, (width, height) in enumerate(scenes.SIZES):
        elements.append(f'<image name="scene_{image + 1}.jpg" width="{width}" height="{height}">')
        for label, (x, y, w, h) in shapes_of(image):
            ring = scenes.ring(label, (x, y, w, h))
            points = ";".join(f"{px},{py}" for px, py in zip(ring[::2], ring[1::2], strict=True))
            box = f'box xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"'
            shape = box if label == 1 else f'polygon points="{points}"'
            elements.append(f'<{shape} label="{scenes.CLASSES[label]}"/>')
        elements.append("</image>")
    put("set/annotations.xml", f"<annotations>{''.join(elements)}</annotations>")
    assert sorted(objects_of(read())) == sorted(EXPECTED)


def test_label_studios_json():
    scenes.draw_images("set/images")
    tasks = []
    for image, (width, height) in enumerate(scenes.SIZES):
        results = []
        for label, box in shapes_of(image):
            percent = [100 * value / (width, height)[i % 2] for i, value in enumerate(box)]
            value = dict(zip(("x", "y", "width", "height"), percent, strict=True))
            value["rectanglelabels"] = [scenes.CLASSES[label]]
            size = dict(original_width=width, original_height=height)
            results.append(dict(type="rectanglelabels", value=value, **size))
        data = dict(image=f"/data/upload/1/0a1b2c3d-scene_{image + 1}.jpg")
        tasks.append(dict(id=image, data=data, annotations=[dict(result=results)]))
    put("set/project-1.json", json.dumps(tasks))
    assert objects_of(read()) == EXPECTED


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("via.json", '{"a": {"regions": [{"shape_attributes": {}}]}}', "VIA"),
        ("labelTxt/scene_1.txt", "1 1 9 1 9 9 1 9 plane 0\n", "DOTA"),
        ("labels.xlsx", "PK", "labels.xlsx"),
    ],
)
def test_other_label_files_are_refused_by_name(file, text, name):
    scenes.draw_images("set/images")
    put(f"set/{file}", text)
    assert name in errors_of()


def test_label_studios_upright_boxes_on_a_rotated_photo():
    Path("set").mkdir()
    scenes.save_with_orientation(Image.new("RGB", (80, 40)), "set/phone.jpg")
    coco = dict(
        images=[dict(id=1, file_name="phone.jpg", width=80, height=40)],
        categories=[dict(id=1, name="cup")],
        annotations=[dict(id=1, image_id=1, category_id=1, bbox=[5, 50, 20, 25])],
    )
    put("set/result.json", json.dumps(coco))
    (image,) = read().images
    assert (image.width, image.height, image.objects[0].box) == (40, 80, [5, 50, 20, 25])
    assert "Leave --ignore-exif" in errors_of(ignore_exif=True)


def test_cvats_rotation_in_voc():
    voc()
    rotation = "<attribute><name>rotation</name><value>90</value></attribute>"
    edit(
        "set/*/*1.xml",
        lambda t: t.replace("</object>", f"<attributes>{rotation}</attributes></object>", 1),
    )
    assert objects_of(read())[0] == (0, "block", [9, 1, 14, 24])
    assert "rotation" in notes_of(read())


@pytest.mark.parametrize(("false_box", "expected"), [([46, 6, 4, 4], 0.5), ([44, 4, 30, 12], 1)])
def test_a_difficult_object_forgives_only_a_box_that_matches_it(false_box, expected):
    voc()
    edit(
        "set/*/*3.xml",
        lambda t: t.replace("0</difficult><bndbox><xmin>44", "1</difficult><bndbox><xmin>44"),
    )
    labels = read()
    block = labels.classes.index("block")
    detections = [
        dict(category_id=block, bbox=box, score=score, area=box[2] * box[3])
        for box, score in [(false_box, 0.9), ([52, 30, 14, 20], 0.8)]
    ]
    result = run_coco_eval("bbox", labels.images[2:], [detections], 3).eval["precision"]
    assert summarize_ap(result[:, :, block : block + 1])["mAP_50"] == expected


def test_input_past_a_limit_is_refused():
    with_yaml("a: &a [1]\nb: [" + "*a, " * 101 + "]\ntrain: train/images\n" + NAMES)
    assert "over 100 aliases" in errors_of()
    shutil.rmtree("set")

    scenes.write_instances(
        lambda c: c["categories"].extend(dict(id=i, name=str(i)) for i in range(9, 25_010))
    )
    assert "25,000 classes" in read_coco(DatasetSource("labels.json", "images")).issues.errors[0]

    labelme(lambda c: c["shapes"][1].update(shape_type="polygon", points=[[1, 2], [3, 1]] * 50_001))
    assert "limit is 100,000" in errors_of(masks=True)


@pytest.mark.parametrize("by_list", [False, True])
def test_one_coco_file_with_splits_in_its_folders_or_one_list(by_list):
    def move(coco):
        for image, split in zip(coco["images"], ["train", "val", "train"], strict=True):
            name = image["file_name"]
            image["file_name"] = name if by_list else f"{split}/{name}"
            put(f"set/{image['file_name']}", Path("images", name).read_bytes())

    put("set/val.txt" if by_list else "set/README.txt", "scene_2.jpg")
    scenes.write_instances(move, name="set/coco.json")
    assert [[i.id for i in read(split=s).images] for s in ("train", "val")] == [[1, 3], [2]]


def test_a_table_whose_splits_reuse_names_and_whose_class_column_has_another_title():
    rows = ["Frame,cell_type,x,y,w,h,split"]
    for split, kind in (("train", "red"), ("val", "white")):
        scenes.draw_images(f"set/{split}")
        rows.append(f"scene_1.jpg,{kind},1,2,3,4,{split}")
    put("set/boxes.csv", "\n".join(rows))
    columns = {"class": "cell_type"}
    assert objects_of(read(columns=columns)) == [(0, "red", [1, 2, 3, 4])]
    assert objects_of(read(split="val", columns=columns)) == [(0, "white", [1, 2, 3, 4])]


def test_a_lone_train_folder_may_hold_trains():
    for name in ("bus", "train"):
        voc(f"set/{name}", f"set/{name}")
    assert len(read().images) == 6
