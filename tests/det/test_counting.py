"""Each object of an export counts once, and none vanishes."""

import base64
import io
import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image

from ..user_data import scenes
from .exports import put
from .test_exports import notes_of, objects_of, read

WIDTH, HEIGHT = scenes.SIZES[0]
TRIANGLE = [[10, 10], [30, 10], [10, 30]]


def cvat(*images):
    scenes.draw_images("set/images")
    elements = [f'<image name="scene_1.jpg">{shapes}</image>' for shapes in images]
    put("set/annotations.xml", f"<annotations>{''.join(elements)}</annotations>")


def cvat_box(x1, y1, x2, y2, group=1, label="cup"):
    return f'<box label="{label}" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" group_id="{group}"/>'


CVAT_TRIANGLE = '<polygon label="cup" points="10,10;30,10;10,30" group_id="1"/>'


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (cvat_box(9, 9, 31, 31) + CVAT_TRIANGLE, [("cup", [10, 10, 20, 20])]),
        (cvat_box(40, 10, 50, 20) + CVAT_TRIANGLE, [("cup", [10, 10, 40, 20])]),
        (cvat_box(1, 1, 5, 5) + cvat_box(7, 2, 9, 8), [("cup", [1, 1, 8, 7])]),
        (
            cvat_box(1, 1, 5, 5, 0) + cvat_box(7, 2, 9, 8, 0),
            [("cup", [1, 1, 4, 4]), ("cup", [7, 2, 2, 6])],
        ),
        (
            cvat_box(1, 1, 5, 5, label="lid") + CVAT_TRIANGLE,
            [("lid", [1, 1, 4, 4]), ("cup", [10, 10, 20, 20])],
        ),
    ],
)
def test_a_cvat_group_is_one_object(shapes, expected):
    cvat(shapes)
    assert [obj[1:] for obj in objects_of(read())] == expected


def test_a_box_around_a_labelme_polygon_is_no_part_of_its_mask():
    scenes.draw_images("set")
    shapes = [
        dict(label="cup", points=TRIANGLE, shape_type="polygon", group_id=1),
        dict(label="cup", points=[[10, 10], [30, 30]], shape_type="rectangle", group_id=1),
    ]
    put("set/scene_1.json", json.dumps(dict(shapes=shapes, imagePath="scene_1.jpg")))
    (obj,) = read(masks=True).images[0].objects
    assert obj.area == pytest.approx(200, abs=15)


def test_an_image_in_several_cvat_tasks_is_read_once():
    cvat(cvat_box(1, 1, 5, 5), cvat_box(2, 2, 6, 6), "")
    labels = read()
    assert objects_of(labels) == [(0, "cup", [2, 2, 4, 4])]
    assert "several times" in notes_of(labels)


@pytest.mark.parametrize(
    ("width", "height", "runs"),
    [(-50_000, -50_000, "0,2500000000"), (4, 4, "2500000016,-2500000000"), (0, 0, "0")],
)
def test_an_impossible_mask_is_refused_before_it_is_decoded(width, height, runs):
    cvat(f'<mask label="cup" left="0" top="0" width="{width}" height="{height}" rle="{runs}"/>')
    tracemalloc.start()
    errors = read().issues.errors
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "malformed shapes" in errors[0]
    assert peak < 1e8


def rectangle(label="cup", x=10, **fields):
    value = dict(x=x, y=25, width=50, height=50, rectanglelabels=[label])
    return dict(type="rectanglelabels", value=value, **fields)


def task(*annotations, number=1, data=None):
    data = data or {"image": "scene_1.jpg"}
    return dict(id=number, data=data, annotations=[dict(result=r) for r in annotations])


def label_studio(*tasks, masks=False):
    scenes.draw_images("set/images")
    put("set/tasks.json", json.dumps(tasks))
    return read(masks=masks)


@pytest.mark.parametrize(
    "tasks",
    [
        [task([rectangle(x=20)], [rectangle()])],
        [task([rectangle(x=20)]), task([rectangle()])],
        [task([rectangle(x=20)]), task([rectangle()], number=2), task([], number=3)],
    ],
)
def test_of_several_annotations_the_last_is_read(tasks):
    labels = label_studio(*tasks)
    assert objects_of(labels) == [(0, "cup", [8, 14, 40, 28])]
    assert "several times" in notes_of(labels)


@pytest.mark.parametrize(
    ("data", "first", "second"),
    [
        (
            {"front": "scene_1.jpg", "back": "scene_3.jpg"},
            dict(to_name="front"),
            dict(to_name="back"),
        ),
        ({"pages": ["scene_1.jpg", "scene_3.jpg"]}, dict(item_index=0), dict(item_index=1)),
    ],
)
def test_each_of_a_tasks_images_gets_its_own_objects(data, first, second):
    labels = label_studio(task([rectangle(**first), rectangle("pot", **second)], data=data))
    assert [obj[:2] for obj in objects_of(labels)] == [(0, "cup"), (1, "pot")]


def test_an_image_that_is_only_shown_is_not_background():
    data = {"image": "scene_1.jpg", "example": "scene_3.jpg"}
    assert len(label_studio(task([rectangle(to_name="image")], data=data)).images) == 1
    labels = label_studio(task([rectangle(to_name="img")], data=data))
    assert "several images" in labels.issues.errors[0]


def test_an_image_under_two_keys_is_one():
    data = {"img": "/data/local-files/?d=images/scene_1.jpg", "file_name": "scene_1.jpg"}
    assert len(objects_of(label_studio(task([rectangle(to_name="image")], data=data)))) == 1


def vector(**fields):
    corners = [dict(x=100 * x / WIDTH, y=100 * y / HEIGHT, **fields) for x, y in TRIANGLE]
    return dict(type="vectorlabels", value=dict(vertices=corners, closed=True, vectorlabels=["a"]))


def bitmask():
    pixels = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    pixels[10:30, 10:20, 3] = pixels[29, 29, 3] = 255
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    address = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return dict(type="bitmasklabels", value=dict(imageDataURL=address, bitmasklabels=["a"]))


@pytest.mark.parametrize("result", [vector(), bitmask()])
def test_vectors_and_bitmasks_are_objects(result):
    remark = dict(type="choices", value=dict(choices=["blurred"]))
    labels = label_studio(task([result, remark]), masks=True)
    assert objects_of(labels) == [(0, "a", [10, 10, 20, 20])]
    assert labels.images[0].objects[0].area == pytest.approx(200, abs=15)


@pytest.mark.parametrize(
    "result", [vector(isBezier=True), dict(type="splinelabels", value=dict(splinelabels=["a"]))]
)
def test_a_result_that_we_do_not_read_is_refused(result):
    (error,) = label_studio(task([rectangle(), result])).issues.errors
    assert "do not read" in error
