"""``predict --save-labels``: what it writes reads back, in our readers and in others'."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import supervision
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO

import mmscformer
from mmscformer.data import rle
from mmscformer.data.formats.shapes import to_rle
from mmscformer.data.tree import list_folder
from mmscformer.errors import ConfigError

from ..det.exports import put, voc
from ..det.test_exports import read
from ..seg.test_layouts import read_back
from ..user_data import scenes
from .test_tiles import Oracle

CLASSES = ["no", "円盤: <1> & 2", "unused", "Apple"]
FORMATS = ["coco", "yolo", "voc", "labelme"]


def draw_objects(seed):
    """Return an image of object ids: an ellipse, a ring, and one object in two parts."""
    random = np.random.default_rng(seed)
    ids = np.zeros((90 + seed, 200), np.uint8)
    x, y, radius = (int(value) for value in random.integers(20, 30, 3))
    cv2.ellipse(ids, (x, y), (radius, 14), random.uniform(0, 180), 0, 360, 1, -1)
    cv2.circle(ids, (120, y + 20), radius, 2, 10)
    ids[70:, x : x + 20] = ids[60:85, 180:] = 3
    return ids


def predict(monkeypatch, label_format, images, task="detector", masks=True, out="set"):
    oracle = Oracle(task, masks)
    oracle.classes = CLASSES if task == "detector" else ["background", *scenes.CLASSES]
    monkeypatch.setattr("mmscformer.inference.predictor.OnnxBackend", lambda *_: oracle)
    for name, ids in images.items():
        Path("new", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(ids).save(Path("new", name))
    mmscformer.predict("m.onnx", "new", out, save_labels=label_format)
    return mmscformer.Predictor("m.onnx")("new")


@pytest.mark.parametrize("masks", [True, False])
@pytest.mark.parametrize("label_format", FORMATS)
@pytest.mark.parametrize("seed", range(3))
def test_objects_survive_the_round_trip(monkeypatch, seed, label_format, masks):
    images = {"a/x y.png": draw_objects(seed), "val/x y.png": draw_objects(seed + 5)}
    images["z.png"] = np.zeros((30, 40), np.uint8)
    predictions = predict(monkeypatch, label_format, images, masks=masks)
    has_masks = masks and label_format != "voc"
    labels = read(masks=has_masks)
    assert labels.issues.errors == []
    assert labels.classes == CLASSES
    for image, prediction in zip(labels.images, predictions, strict=True):
        assert Path(image.path).read_bytes() == prediction.path.read_bytes()
        assert [obj.label for obj in image.objects] == prediction.class_ids.tolist()
        for obj, box, record in zip(
            image.objects, prediction.boxes, prediction.objects, strict=True
        ):
            assert obj.corners == pytest.approx(box, abs=1.01 if has_masks else 0.01)
            if has_masks:
                mask = to_rle(obj.mask, image.width, image.height)
                assert mask_utils.iou([mask], [record["segmentation"]], [0]) > 0.93


@pytest.mark.parametrize("label_format", FORMATS)
def test_a_segmentors_regions_survive_it(monkeypatch, label_format):
    images = {f"{index + 1}.png": scenes.label_map(index) for index in range(3)}
    predict(monkeypatch, label_format, images, "segmentor")
    cfg, maps = read_back()
    assert cfg.classes == ["background", *scenes.CLASSES]
    for labels, expected in zip(maps, images.values(), strict=True):
        assert (labels == expected).mean() > 0.99


@pytest.mark.parametrize(
    ("label_format", "paths"),
    [
        ("coco", ["images/train", "annotations/instances_train.json"]),
        ("yolo", ["images/train", "labels/train", "data.yaml"]),
        ("voc", ["JPEGImages", "Annotations"]),
    ],
)
def test_supervision_reads_the_boxes(monkeypatch, label_format, paths):
    (prediction,) = predict(monkeypatch, label_format, {"a.png": draw_objects(0)}, masks=False)
    reader = getattr(
        supervision.DetectionDataset, f"from_{label_format.replace('voc', 'pascal_voc')}"
    )
    dataset = reader(*(f"set/{path}" for path in paths))
    ((_, _, found),) = dataset
    assert [dataset.classes[i] for i in found.class_id] == [
        CLASSES[i] for i in prediction.class_ids
    ]
    np.testing.assert_allclose(found.xyxy, prediction.boxes, atol=1.01)  # Its VOC counts from 1.


def test_pycocotools_reads_the_masks_and_ids_count_from_1(monkeypatch):
    (prediction,) = predict(monkeypatch, "coco", {"a.png": draw_objects(0)})
    coco = COCO("set/annotations/instances_train.json")
    assert min(coco.cats) == min(coco.imgs) == min(coco.anns) == 1
    for record, mask in zip(coco.anns.values(), prediction.masks(), strict=True):
        assert mask_utils.iou([coco.annToRLE(record)], [rle.encode(mask)], [0]) > 0.93


def test_corrections_are_kept_and_other_files_are_not_overwritten(monkeypatch):
    images = {"a.png": draw_objects(0)}
    predict(monkeypatch, "yolo", images)
    put("set/labels/train/a.txt", "corrected")
    predict(monkeypatch, "voc", images)
    assert [path.read_text() for path in Path("set").rglob("a.txt")] == ["corrected"]
    assert len(read().images) == 1
    put("mine/data.yaml", "mine")
    with pytest.raises(ConfigError, match=r"data\.yaml"):
        predict(monkeypatch, "yolo", images, out="mine")


def test_uncorrected_labels_inside_a_dataset_are_not_read(monkeypatch, log):
    voc()
    predict(monkeypatch, "voc", {"a.png": draw_objects(0)}, out="set/round2")
    assert len(read().images) == 3
    assert "round2 was labelled by predict" in log()
    Path("set/round2/predictions.json").unlink()
    assert read().issues.errors == []
    assert len(read().images) == 4
    assert not [name for name in list_folder(Path("set")).images if "overlays" in name]


def test_a_prediction_gives_arrays_saves_itself_and_shows_itself(monkeypatch):
    ids = draw_objects(0)
    (prediction,) = predict(monkeypatch, None, {"a.png": ids})
    np.testing.assert_array_equal(prediction.masks(), [ids == number for number in (1, 2, 3)])
    np.testing.assert_array_equal(
        prediction.boxes - np.array([0, 0, 1, 1]), supervision.mask_to_xyxy(prediction.masks())
    )
    assert prediction.scores.tolist() == [0.999, 0.998, 0.997]
    assert prediction.above(0.9985).labels.max() == 1
    assert json.loads(prediction.save("a.json").read_text())["objects"] == prediction.objects
    assert Image.open(prediction.save("a.jpg")).size == prediction.draw().size
    assert prediction._repr_jpeg_().startswith(b"\xff\xd8")
    assert len(mmscformer.Predictor("m.onnx")("new/*.png")) == 1
    with pytest.raises(ConfigError, match="overwrite"):
        prediction.save(prediction.path)


@pytest.mark.parametrize("label_format", FORMATS)
def test_editing_a_saved_image_leaves_the_original(monkeypatch, label_format):
    predict(monkeypatch, label_format, {"a.png": draw_objects(0)})
    original = Path("new/a.png").read_bytes()
    copies = [path for path in Path("set").rglob("a.png") if path.read_bytes() == original]
    assert copies
    for path in copies:
        path.write_bytes(b"edited in place")
    assert Path("new/a.png").read_bytes() == original
