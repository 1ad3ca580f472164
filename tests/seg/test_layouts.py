"""Mask sets as labelling tools and competitions save them, read by ``init`` without options."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

import mmscformer
from mmscformer.errors import DataError

from ..det.exports import NAMES, labelme, put, yolo
from ..user_data import scenes
from ..user_data.test_planning import init, save_model
from ..user_data.test_silent_faults import BRIEFLY, built

CLASSES = ["background", *scenes.CLASSES]
LABELMAP = "# label:color_rgb:parts:actions\n" + "".join(
    "{}:{},{},{}::\n".format(name, *colour)
    for name, colour in zip(CLASSES, scenes.PALETTE, strict=True)
)


def write(image_name, mask_name, convert=Image.fromarray):
    for index in range(3):
        for name, image in (
            (image_name, scenes.scene(index)),
            (mask_name, convert(scenes.label_map(index))),
        ):
            path = Path("set", name.format(index + 1))
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)


def in_colour(labels):
    return Image.fromarray(np.array(scenes.PALETTE, np.uint8)[labels])


def with_palette(labels):
    image = Image.fromarray(labels)
    image.putpalette([*np.ravel(scenes.PALETTE).tolist(), *[0] * 3 * 251, 224, 224, 192])
    return image


def binary(labels):
    return (labels > 0).astype(np.uint8) * 255


def in_alpha(labels):
    return Image.fromarray(np.dstack([np.full((*labels.shape, 3), 255, np.uint8), binary(labels)]))


def read_back(from_checkpoint=None, **options):
    """Return the config, and each scene's label map as training and validation load it."""
    cfg, _ = init(
        mmscformer.SegmentationData(data="set", **options), from_checkpoint=from_checkpoint
    )
    maps = {}
    for dataset in (built(cfg, "train"), built(cfg, "val")):
        load = next(t for t in dataset.pipeline.transforms if "Label" in type(t).__name__)
        for index in range(len(dataset)):
            sample = load(dataset.get_data_info(index))
            number = next(c for c in Path(sample["img_path"]).stem if c.isdigit())
            maps[int(number) - 1] = sample["gt_seg_map"]
    return cfg, [maps[index] for index in range(3)]


def assert_reads_the_scenes(names=CLASSES, **options):
    cfg, maps = read_back(**options)
    assert sorted(cfg.classes) == sorted(names)
    for index, labels in enumerate(maps):
        expected = np.array(names)[scenes.label_map(index)]
        np.testing.assert_array_equal(np.array(cfg.classes)[labels], expected)
    return cfg


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}_mask.png"),
        ("{}.jpg", "{}.png"),
        ("train/{}_sat.jpg", "train/{}_mask.png"),
        ("img/image_{}.jpg", "gt/mask_{}.png"),
        ("area{0}/images/{0}.jpg", "area{0}/masks/{0}.png"),
        ("leftImg8bit/train/{}_leftImg8bit.png", "gtFine/train/{}_gtFine_labelIds.png"),
    ],
)
def test_where_the_masks_lie(image, mask):
    write(image, mask)
    assert_reads_the_scenes([f"class_{value}" for value in range(4)])


@pytest.mark.parametrize(
    ("file", "text", "convert"),
    [
        ("labelmap.txt", LABELMAP, in_colour),
        ("labelmap.txt", LABELMAP, with_palette),
        ("labelmap.txt", LABELMAP, Image.fromarray),
        ("classes.txt", "\ufeff" + "\r\n".join(CLASSES), Image.fromarray),
        (
            "_classes.csv",
            "Pixel Value, Class\n" + "\n".join(f"{50 * i}, {n}" for i, n in enumerate(CLASSES)),
            lambda labels: Image.fromarray(labels * 50),
        ),
        (
            "class_dict.csv",
            "name;r;g;b\n"
            + "\n".join("{};{};{};{}".format(CLASSES[i], *scenes.PALETTE[i]) for i in (2, 0, 3, 1)),
            in_colour,
        ),
    ],
)
def test_the_sets_own_list_names_the_classes(file, text, convert):
    write("JPEGImages/{}.jpg", "SegmentationClass/{}.png", convert)
    write("JPEGImages/{}.jpg", "SegmentationObject/{}.png")
    put(f"set/{file}", text)
    assert_reads_the_scenes()


def test_the_border_in_vocs_masks_is_ignored():
    def with_border(labels):
        labels[0] = 255
        return with_palette(labels)

    write("images/{}.jpg", "masks/{}.png", with_border)
    put("set/labelmap.txt", LABELMAP)
    _, maps = read_back()
    assert (maps[0][0] == 255).all()
    np.testing.assert_array_equal(maps[0][1:], scenes.label_map(0)[1:])


def test_colours_without_a_list_are_the_classes():
    write("images/{}.jpg", "masks/{}.png", in_colour)
    assert_reads_the_scenes(["class_{}_{}_{}".format(*colour) for colour in scenes.PALETTE])


@pytest.mark.parametrize(
    ("suffix", "convert"),
    [
        ("png", in_alpha),
        ("jpg", lambda labels: Image.fromarray(binary(labels)).convert("RGB")),
        ("png", lambda labels: Image.fromarray(cv2.GaussianBlur(binary(labels), (5, 5), 0))),
    ],
)
def test_two_classes_in_alpha_or_with_soft_edges(suffix, convert):
    write("images/{}.jpg", f"masks/{{}}.{suffix}", convert)
    cfg, maps = read_back()
    assert cfg.classes == ["background", "foreground"]
    for index, labels in enumerate(maps):
        assert (labels == (scenes.label_map(index) > 0)).mean() > 0.99


def test_masks_that_were_resized_with_interpolation_are_refused():
    def blurred(labels):
        return Image.fromarray(cv2.blur(np.array([0, 1, 5, 5], np.uint8)[labels], (3, 3)))

    write("images/{}.jpg", "masks/{}.png", blurred)
    with pytest.raises(DataError, match="--values 0 1 5 --ignore 2 3"):
        read_back()


def test_masks_that_number_their_objects_are_refused():
    Path("set/images").mkdir(parents=True)
    Path("set/masks").mkdir()
    for count in range(1, 6):
        scenes.scene(0).save(f"set/images/{count}.jpg")
        numbers = np.tile(np.arange(80) // 10 % (count + 1), (56, 1)).astype(np.uint8)
        Image.fromarray(numbers).save(f"set/masks/{count}.png")
    with pytest.raises(DataError, match="--threshold 1"):
        read_back()
    assert set(np.unique(read_back(threshold=1)[1][2])) == {0, 1}


@pytest.mark.parametrize(
    "write_polygons",
    [
        labelme,
        lambda: (yolo(polygons=True), put("set/data.yaml", NAMES)),
        lambda: (scenes.draw_images("set"), scenes.write_instances(name="set/coco.json")),
    ],
)
def test_polygons_are_drawn_and_train(write_polygons):
    write_polygons()
    cfg = assert_reads_the_scenes()
    assert cfg.classes[0] == "background"
    assert (
        mmscformer.train(cfg, pretrained=False, cfg_options=BRIEFLY).train_loop.metrics["mIoU"] >= 0
    )


def test_unnamed_yolo_polygons_do_not_become_background():
    yolo(polygons=True)
    assert_reads_the_scenes(["background", "class_0", "class_1", "class_2"])


@pytest.mark.parametrize("convert", [Image.fromarray, in_colour])
def test_a_continued_model_keeps_its_ids_and_a_new_class_comes_last(convert):
    write("images/{}.jpg", "masks/{}.png")
    first, _ = init(mmscformer.SegmentationData(data="set"), arch="xxs")
    first.classes = ["background", "円盤", "gone", "wedge"]
    save_model(first, "first.pth")
    write("images/{}.jpg", "masks/{}.png", convert)
    put("set/labelmap.txt", LABELMAP)
    cfg = assert_reads_the_scenes(from_checkpoint="first.pth")
    assert cfg.classes == ["background", "円盤", "wedge", "block"]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_black_and_white_are_named_by_their_colours_and_not_their_order(suffix):
    write("{}_sat.jpg", f"{{}}_mask.{suffix}", lambda labels: Image.fromarray(binary(labels)))
    put("set/class_dict.csv", "name,r,g,b\nroad,255,255,255\nbackground,0,0,0\n")
    cfg, maps = read_back()
    assert cfg.classes[maps[0][10, 10]] == "road"


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (["gt/{}_color.png", "gt/{}_labelIds.png"], "also has"),
        (["masks/{}.png", "manual/other{}.png"], "manual, masks"),
        (["{}_mask.png", "{}_mask_1.png"], "also has 1_mask"),
    ],
)
def test_several_masks_for_an_image_are_named(masks, message):
    for mask in masks:
        write("{}.jpg" if "/" not in mask else "images/{}.jpg", mask)
    with pytest.raises(DataError, match=message):
        read_back()


def test_another_dataset_is_scored_by_its_own_list_of_classes():
    write("images/{}.jpg", "masks/{}.png")
    put("set/classes.txt", "\n".join(CLASSES))
    cfg, _ = init(mmscformer.SegmentationData(data="set"), arch="xxs")
    save_model(cfg, "m.pth")
    Path("set").rename("gone")
    scores = []
    for order in ([0, 1, 2, 3], [3, 0, 1, 2]):
        values = np.argsort(order).astype(np.uint8)
        write("photos/{}.jpg", "masks/{}.png", lambda m, values=values: Image.fromarray(values[m]))
        put("set/classes.txt", "\n".join(CLASSES[label] for label in order))
        scores.append(mmscformer.test(cfg, "m.pth", data="set"))
    assert scores[0] == scores[1]
