"""Every command and format reads a folder, a name and a choice of weights the same way."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mmscformer
from mmscformer.checkpoint.initial_weights import InitialWeights
from mmscformer.checkpoint.starter import FOLDER
from mmscformer.cli import main
from mmscformer.data import images
from mmscformer.data.inputs import find_inputs
from mmscformer.errors import ConfigError, DataError

from ..cls.test_listed_classes import draw
from ..det.exports import NAMES, put, yolo
from ..det.test_exports import EXPECTED, objects_of, read
from ..helpers import run
from ..inference.models import photo, read_metadata, save_model, small_config
from . import scenes
from .test_planning import FEW_OBJECTS, init, instances
from .test_silent_faults import built, notes_on


@pytest.fixture
def walks(monkeypatch):
    """Counts how often each folder is entered by a walk."""
    counts = Counter()
    walk = os.walk

    def counting(*args, **kwargs):
        for entry in walk(*args, **kwargs):
            counts[Path(entry[0]).absolute()] += 1
            yield entry

    monkeypatch.setattr(os, "walk", counting)
    return counts


def yolo_set():
    yolo()
    put("set/data.yaml", f"train: train/images\n{NAMES}")
    return mmscformer.DetectionData(data="set", masks=False)


def mask_set():
    scenes.write_semantic()
    Path("set").mkdir()
    for name in ("images", "masks"):
        Path(name).rename(f"set/{name}")
    return mmscformer.SegmentationData(data="set")


def class_set():
    draw("train/x/a.png", "train/y/b.png", "val/x/c.png", "val/y/d.png")
    return mmscformer.ClassificationData(data="set")


@pytest.mark.parametrize("make", [yolo_set, mask_set, class_set])
def test_a_command_walks_a_folder_once(make, walks):
    def most_walks():
        most = max(count for path, count in walks.items() if "set" in path.parts)
        walks.clear()
        return most

    cfg, _ = init(make(), arch="xxs", size=64)
    assert most_walks() == 1
    options = {
        "train_cfg.max_iters": 1,
        **(FEW_OBJECTS if make is yolo_set else {}),
        "report": True,
    }
    checkpoint = mmscformer.train(cfg, cfg_options=options).checkpoint_hook.last_ckpt
    assert Path("work_dirs/mine/report.html").exists()
    assert most_walks() == 1
    mmscformer.test(cfg, checkpoint, split="val")
    assert most_walks() == 1


def test_predict_skips_the_folders_that_init_skips():
    draw("a.png", "runs/detect/train/a.png", "work_dirs/x/a.png")
    for inputs in (["set"], ["set/**/*.png"]):
        assert [path.as_posix() for path in find_inputs(inputs)[0].values()] == ["a.png"]


def test_train_does_not_decode_again_what_init_has(monkeypatch):
    data = class_set()
    for path in Path("set").rglob("*.png"):
        os.utime(path, (1e9, 1e9))  # Files that have just changed are not cached.
    cfg, _ = init(mmscformer.ClassificationData(data=data.data, skip_bad=True))
    monkeypatch.setattr(images, "_inspect", lambda *_: pytest.fail("It was decoded again."))
    assert len(built(cfg)) == 2


@pytest.mark.process
def test_training_on_coco_imports_no_other_format():
    init(instances(), arch="xxs", size=64)
    options = {**FEW_OBJECTS, "train_cfg.max_iters": 1, "report": True}
    code = f"import sys, mmscformer; mmscformer.train('mine.py', cfg_options={options}); "
    modules = run(sys.executable, "-c", code + "print(*sys.modules)").split()
    loaded = {name.rpartition(".")[2] for name in modules if ".data.formats." in name}
    assert "coco" in loaded
    assert not loaded & {"yolo", "voc", "labelme", "cvat", "label_studio", "csv_boxes", "export"}


@pytest.mark.parametrize("form", ["upload/1/0a1b2c3d-{}.jpg", "{}.png", "C:\\old\\{}.JPG", "{}"])
def test_coco_and_csv_find_an_image_under_the_same_names(form):
    scenes.draw_images("set/images")
    names = [form.format(f"scene_{number}") for number in (1, 2, 3)]
    coco = scenes.clean_coco()
    for image, name in zip(coco["images"], names, strict=True):
        image["file_name"] = name
    put("set/labels.json", json.dumps(coco))
    rows = [",".join(map(str, [names[i], name, *box])) for i, name, box in EXPECTED]
    put("set/labels.csv", "\n".join(["file,class,x,y,w,h", *rows]))
    assert objects_of(read(label_format="coco")) == EXPECTED
    assert objects_of(read(label_format="csv")) == EXPECTED


def test_a_mask_does_not_stand_in_for_its_missing_image():
    scenes.write_semantic()
    scenes.write_instances()
    Path("images/scene_2.jpg").unlink()
    with pytest.raises(DataError, match=r"missing: scene_2\.jpg"):
        init(mmscformer.DetectionData(train_ann="labels.json", train_images="."))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("0 a\n1 b\n2 c\n3 d\n", "abcd"),
        ("# Our classes\r\na\r\nb\r\n\r\nc\r\nd", "abcd"),
        ("1: b\n0: a\n2: c\n3: d", None),
        ("30 km/h\n50 km/h\n70 km/h\n90 km/h", ["30 km/h", "50 km/h", "70 km/h", "90 km/h"]),
        ("0 legs\n1 leg\n2 legs\n#3 leg", ["0 legs", "1 leg", "2 legs", "#3 leg"]),
        ("0 legs\n1 leg\n2 legs\n3 legs", ["0 legs", "1 leg", "2 legs", "3 legs"]),
        ("#\n$\n%\n&", "#$%&"),
    ],
)
def test_a_class_list_means_the_same_for_yolo_and_for_masks(text, names):
    yolo("boxes/images", "boxes/labels")
    put("boxes/classes.txt", text)
    assert read("boxes").classes == list(names or "abcd")
    data = mask_set()
    put("set/classes.txt", text)
    cfg, _ = init(data)
    values = cfg.train_dataloader.dataset.get("values", range(4))
    assert [name for _, name in sorted(zip(values, cfg.classes, strict=True))] == list(
        names or "abcd"
    )


def test_a_stored_config_keeps_the_names_that_it_took_from_a_class_list():
    yolo()
    put("set/classes.txt", "0 a\n1 b\n2 c")
    assert objects_of(read(classes=["0 a", "1 b", "2 c"]))[0][1] == "1 b"


def label_map(seed):
    return (photo(40, 40, seed)[..., 0] > 128).astype(np.uint8) * 255


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("scans/{n}.png", "masks/{n}.png"),
        ("scans/img_{n}.jpg", "gt/{n}.png"),
        ("{kind}/{n}.png", "{kind}/masks/{n}.png"),
        ("{kind}/{n}.jpg", "{kind}/{n}_seg.jpg"),
        ("{kind}/{n}.jpg", "{kind}/{n}.png"),
    ],
)
def test_masks_are_not_photos_of_a_class(image, mask):
    fields = [dict(kind="ab"[n % 2], n=n) for n in range(6)]
    draw(*(image.format(**field) for field in fields))
    for field in fields:
        path = Path("set", mask.format(**field))
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(label_map(field["n"])).save(path, quality=95)
    with pytest.raises(DataError, match="init semantic"):
        init(mmscformer.ClassificationData(data="set"))


def test_the_masks_of_plain_drawings_are_found_by_their_folder():
    for folder, colour in (("scans", (200, 30, 30)), ("masks", (255, 255, 255))):
        Path("set", folder).mkdir(parents=True)
        for number in range(3):
            pixels = (label_map(number)[..., None] // 255 * colour).astype(np.uint8)
            Image.fromarray(pixels).save(f"set/{folder}/{number}.png")
    with pytest.raises(DataError, match="init semantic"):
        init(mmscformer.ClassificationData(data="set"))


def test_a_class_of_drawings_gets_only_a_note():
    draw(*(f"photo/{number}.png" for number in range(4)))
    Path("set/drawing").mkdir()
    for number in range(4):
        Image.fromarray(label_map(number)).save(f"set/drawing/{number}.png")
    assert "init semantic" in notes_on(mmscformer.ClassificationData(data="set"))


def test_photos_of_face_masks_are_a_class():
    draw(*(f"{kind}/{number}.png" for kind in ("mask", "bare") for number in range(4)))
    assert init(mmscformer.ClassificationData(data="set"))[0].classes == ["bare", "mask"]


def test_init_takes_the_starter_weights_by_name():
    default = Path(init(instances())[0].filename).read_text()
    for options in (
        dict(from_checkpoint="starter"),
        dict(from_checkpoint="S"),
        dict(heads_from="starter"),
    ):
        assert Path(init(instances(), **options)[0].filename).read_text() == default
    assert init(instances(), from_checkpoint="xs")[0].model.backbone.arch == "xs"
    with pytest.raises(ConfigError, match="--arch"):
        init(instances(), from_checkpoint="xs", arch="m")


def test_a_file_wins_over_the_starter_weights_of_its_name():
    arch = {"type": "SCFormer", "name": "xs"}
    assert InitialWeights.parse(True).file(arch) == FOLDER / "scformer_xs.pth"
    assert InitialWeights.parse("m").file(arch) == FOLDER / "scformer_m.pth"
    for name in ("starter", "m"):
        Path(name).touch()
        assert InitialWeights.parse(name).file(arch) == name


def test_the_experiments_take_a_checkpoint_alone(shapes):
    cfg = small_config("cls", shapes)
    cfg.dump("c.py")
    save_model(cfg)
    draw("a.png")
    flags = ["set/a.png", "--figures", "spectrum", "--size", "64", "--out-dir"]
    assert main(["analyze", "m.pth", *flags, "alone"]) == 0
    assert main(["analyze", "c.py", "m.pth", *flags, "both"]) == 0
    alone, both = (list(np.load(f"{out}/spectrum.npz").values()) for out in ("alone", "both"))
    np.testing.assert_equal(alone, both)
    assert main(["benchmark", "m.pth", "--size", "64", "--rounds", "1"]) == 0


def test_an_option_sets_the_tile(shapes):
    save_model(small_config("seg", shapes, {"tile": 64}))
    for tile in (0, 128):
        mmscformer.export("m.pth", "m.onnx", cfg_options={"tile": tile})
        assert read_metadata("m.onnx").get("tile", 0) == tile
