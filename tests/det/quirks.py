"""Quirks that labelling tools put into COCO files. Each quirk edits a clean file's contents."""

import codecs
import itertools
import json
from pathlib import Path

from PIL import Image

from ..user_data import scenes


def edit_all(section, change):
    def quirk(coco):
        for position, record in enumerate(coco[section]):
            record.update(change(record, position))

    return quirk


def one(section, number, **values):
    return lambda coco: coco[section][number - 1].update(values)


def without(section, *keys):
    return lambda coco: [record.pop(key) for record in coco[section] for key in keys]


def combine(*quirks):
    return lambda coco: [quirk(coco) for quirk in quirks]


def renumber(section, key, new_id):
    return combine(
        edit_all(section, lambda record, _: dict(id=new_id(record["id"]))),
        edit_all("annotations", lambda record, _: {key: new_id(record[key])}),
    )


def names(template):
    return edit_all("images", lambda _, i: dict(file_name=template.format(f"scene_{i + 1}.jpg")))


def segmentations(convert):
    return edit_all("annotations", lambda _, i: dict(segmentation=convert(scenes.SHAPES[i])))


def uncompressed(shape):
    pixels = [False, *scenes.mask(*shape).ravel(order="F")]
    counts = [len(list(run)) for _, run in itertools.groupby(pixels)]
    return dict(size=scenes.rle(*shape)["size"], counts=[counts[0] - 1, *counts[1:]])


def points(shape):
    ring = scenes.ring(*shape[1:])
    return [ring[i : i + 2] for i in range(0, len(ring), 2)]


def placeholder_category(name):
    def quirk(coco):
        edit_all("categories", lambda *_: dict(supercategory=name))(coco)
        coco["categories"].insert(0, dict(id=0, name=name, supercategory="none"))

    return quirk


def image(number, name, write):
    return combine(lambda _: write(Path("images", name)), one("images", number, file_name=name))


def truncated_image(length):
    return lambda path: path.write_bytes(Path("images/scene_2.jpg").read_bytes()[:length])


def reordered(coco):
    renumber("categories", "category_id", lambda old: 40 - old)(coco)
    coco["categories"].reverse()


def as_text(coco):
    for record in coco["annotations"]:
        record["bbox"][2:] = map(str, record["bbox"][2:])


def blank_image(coco):
    Image.new("RGB", (40, 40)).save("images/blank.jpg")
    coco["images"].append(dict(id=4, file_name="blank.jpg", width=40, height=40))


def two_folders(coco):
    for folder in "ab":
        scenes.draw_images(f"images/{folder}")
    Path("images/scene_1.jpg").unlink()
    coco["images"][0]["file_name"] = "upload/scene_1.jpg"


sideways = scenes.scene(0).transpose(Image.Transpose.ROTATE_90)

SAME_AS_CLEAN = {
    "clean": lambda coco: None,
    "no_info_licenses": lambda coco: (coco.pop("info"), coco.pop("licenses")),
    "no_area": without("annotations", "area"),
    "no_iscrowd": without("annotations", "iscrowd"),
    "no_width_height": without("images", "width", "height"),
    "no_annotation_ids": without("annotations", "id"),
    "area_0": edit_all("annotations", lambda *_: dict(area=0)),
    "annotation_ids_from_0": edit_all("annotations", lambda _, i: dict(id=i)),
    "image_ids_from_0": renumber("images", "image_id", lambda old: old - 1),
    "category_ids_from_0": renumber("categories", "category_id", lambda old: old - 1),
    "annotation_ids_repeated": edit_all("annotations", lambda _, i: dict(id=i % 3 + 1)),
    "string_image_ids": renumber("images", "image_id", lambda old: f"image {old}"),
    "string_image_ids_in_annotations": edit_all(
        "annotations", lambda r, _: dict(image_id=str(r["image_id"]))
    ),
    "categories_out_of_id_order": renumber("categories", "category_id", {1: 30, 2: 7, 3: 12}.get),
    "categories_repeated": lambda coco: coco["categories"].extend(coco["categories"][::-1]),
    "dummy_category": placeholder_category("shapes"),
    "dummy_category_same_name": placeholder_category("block"),
    "flat_polygon": segmentations(lambda shape: scenes.ring(*shape[1:])),
    "polygon_in_two_parts": one(
        "annotations",
        1,
        segmentation=[scenes.ring(1, [4, 6, 10, 14]), scenes.ring(1, [14, 6, 14, 14])],
    ),
    "short_polygon_extra": one(
        "annotations", 1, segmentation=[[70, 1, 72, 2], scenes.ring(*scenes.SHAPES[0][1:])]
    ),
    "uncompressed_rle": segmentations(uncompressed),
    "compressed_rle": segmentations(lambda shape: scenes.rle(*shape)),
    "box_numbers_as_strings": as_text,
    "backslash_names": names("..\\images\\{}"),
    "dotdot_names": names("../images/{}"),
    "stale_folder_names": names("/data/upload/3/{}"),
    "utf8_bom": lambda coco: codecs.BOM_UTF8 + json.dumps(coco, ensure_ascii=False).encode(),
    "exif_rotated": image(
        1, "exif6.jpg", lambda path: scenes.save_with_orientation(sideways, path)
    ),
    # Variants of the quirks above.
    "utf16": lambda coco: json.dumps(coco, ensure_ascii=False).encode("utf-16"),
    "mixed_image_ids": renumber("images", "image_id", {1: "first", 2: 2.0, 3: 3}.get),
    "category_ids_as_text": edit_all("categories", lambda r, _: dict(id=str(r["id"]))),
    "padded_names": edit_all("categories", lambda r, _: dict(name=f" {r['name']} ")),
    "sizes_as_text": edit_all(
        "images", lambda r, _: dict(width=str(r["width"]), height=float(r["height"]))
    ),
    "iscrowd_as_text": edit_all("annotations", lambda *_: dict(iscrowd="0")),
    "nulls": edit_all("annotations", lambda *_: dict(area=None, iscrowd=None, id=None)),
    "point_pairs": segmentations(points),
    "rings_of_point_pairs": segmentations(lambda shape: [points(shape)]),
    "polygon_as_text": segmentations(lambda shape: [list(map(str, scenes.ring(*shape[1:])))]),
    "rle_in_a_list": segmentations(lambda shape: [scenes.rle(*shape)]),
    "two_corners": one("annotations", 1, segmentation=[[28, 20, 4, 6]]),
    "names_with_commas": edit_all("categories", lambda r, _: dict(name=f"{r['name']},\r")),
    "no_boxes": without("annotations", "bbox"),
    "box_drawn_backwards": one("annotations", 1, bbox=[28, 20, -24, -14]),
    "images_repeated": lambda coco: coco["images"].append(dict(coco["images"][0])),
    "upper_case_names": one("images", 1, file_name="C:\\Export\\SCENE_1.JPG"),
    "url_names": image(1, "my scene.jpg", scenes.scene(0).save),
}
SAME_AS_CLEAN["url_names"] = combine(
    SAME_AS_CLEAN["url_names"], one("images", 1, file_name="s3://bucket/my%20scene.jpg")
)

all_iscrowd = combine(
    segmentations(uncompressed), edit_all("annotations", lambda *_: dict(iscrowd=1))
)
boxes_only = segmentations(lambda shape: [])
boxes_from_centre = edit_all(
    "annotations",
    lambda r, _: dict(
        bbox=[r["bbox"][0] + r["bbox"][2] / 2, r["bbox"][1] + r["bbox"][3] / 2, *r["bbox"][2:]]
    ),
)
exif_ignored = image(
    1, "tagged6.jpg", lambda path: scenes.save_with_orientation(scenes.scene(0), path)
)
corner_boxes = edit_all(
    "annotations",
    lambda r, _: dict(
        bbox=[*r["bbox"][:2], r["bbox"][0] + r["bbox"][2], r["bbox"][1] + r["bbox"][3]]
    ),
)

# Each value is a quirk and a pattern that its error message must match.
REFUSED = {
    "unknown_category_id": (one("annotations", 5, category_id=9), r"annotation 5 .*category id 9"),
    "all_iscrowd": (all_iscrowd, r"iscrowd=1 on every annotation.*--crowd-as-objects"),
    "boxes_only": (boxes_only, r"no masks.*init boxes"),
    "one_box_without_mask": (
        one("annotations", 5, segmentation=[]),
        r"mask is missing: annotation 5",
    ),
    "boxes_disagree_with_masks": (boxes_from_centre, r"do not fit their masks.*--boxes-from-masks"),
    "truncated": (lambda coco: json.dumps(coco).encode()[:700], r"labels\.json: not complete JSON"),
    "exif_ignored_by_labeller": (exif_ignored, r"EXIF rotation.*tagged6\.jpg.*--ignore-exif"),
    "size_mismatch": (
        image(1, "double.jpg", scenes.scene(0).resize((160, 112)).save),
        r"double\.jpg \(image 160x112, labels 80x56\)",
    ),
    "missing_image": (one("images", 2, file_name="scene_9.jpg"), r"missing: scene_9\.jpg"),
    "unreadable_image": (image(2, "cut.jpg", truncated_image(100)), r"unreadable.*cut\.jpg"),
    # Variants of the quirks above.
    "half_an_image": (image(2, "cut.jpg", truncated_image(-300)), r"truncated.*cut\.jpg"),
    "ambiguous_name": (two_folders, r"match several images: upload/scene_1\.jpg"),
    "two_names_one_file": (one("images", 3, file_name="other/scene_1.jpg"), r"point to one file"),
    "image_id_clash": (one("images", 3, id=1), r"1 is scene_1\.jpg and scene_3\.jpg"),
    "category_id_clash": (one("categories", 3, id=1), r"1 is 'wedge' and '円盤'"),
    "unknown_image_id": (one("annotations", 2, image_id=7), r"annotation 2 \(image id 7\)"),
    "nan_box": (
        one("annotations", 2, bbox=[1, 2, float("nan"), 4]),
        r"finite numbers: annotation 2",
    ),
    "odd_polygon": (one("annotations", 2, segmentation=[[1] * 7]), r"annotation 2 .*odd number"),
    "wild_polygon": (one("annotations", 2, segmentation=[[0, 0, 1e9, 0, 5, 5]]), r"far outside"),
    "rle_of_another_size": (
        one("annotations", 4, segmentation=scenes.rle(*scenes.SHAPES[0])),
        r"size \[56, 80\]",
    ),
    "rle_cut_short": (
        one("annotations", 1, segmentation=dict(size=[56, 80], counts="52")),
        r"cover 7 of 4480",
    ),
    "outside": (
        one("annotations", 1, bbox=[90, 6, 9, 9], segmentation=[scenes.ring(1, [90, 6, 9, 9])]),
        r"outside their image: annotation 1",
    ),
    "normalised": (
        edit_all(
            "annotations",
            lambda *_: dict(
                bbox=[0.1, 0.1, 0.5, 0.5], segmentation=[scenes.ring(1, [0.1, 0.1, 0.5, 0.5])]
            ),
        ),
        r"pixels, not 0 to 1",
    ),
    "no_annotations": (
        lambda coco: coco.pop("annotations"),
        r"no usable objects: 3 usable images",
    ),
    "results_file": (lambda coco: json.dumps(coco["annotations"]).encode(), r"not a COCO file"),
    "nested": (lambda coco: b"[" * 500_000, r"nested"),
    "not_unicode": (
        lambda coco: json.dumps(coco, ensure_ascii=False).encode("shift_jis"),
        r"not UTF-8",
    ),
}
