"""init, check-data, train and predict, as a user runs them."""

import json
import os
import shlex
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO

import mmscformer
from mmscformer.cli import main
from mmscformer.data.images import open_image
from mmscformer.errors import ConfigError, DataError

from ..det import quirks
from ..helpers import TINY_BACKBONE, saved
from ..shortcuts import format_with_yapf
from . import scenes

NAMES = ['it\'s "{{ fileDirname }}"', "{{_base_.model}}\n{{$HOME:x}} \\", "円盤 $x^$"]
COCO_FILES = ["--train-ann", "labels.json", "--train-images", "images", "--no-timing"]
MASK_FOLDERS = ["--train-images", "images", "--train-masks", "masks", "--no-timing"]
BRIEFLY = TINY_BACKBONE | {
    "report": False,
    "train_cfg.max_iters": 2,
    "train_dataloader.batch_size": 2,
}
FEW_OBJECTS = {
    "model.train_cfg.rcnn.sampler.num": 16,
    "model.test_cfg": dict(rpn=dict(max_per_img=20), rcnn=dict(score_thr=0, max_per_img=6)),
}


@pytest.fixture(scope="module", params=["instance", "boxes", "semantic"])
def trained(request, tmp_path_factory):
    """The kind, the config as it was trained, and the checkpoint."""
    kind = request.param
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("my data")
        patch.chdir(folder)
        if kind == "semantic":
            patch.setattr("mmengine.config.config.FormatCode", format_with_yapf)
            scenes.write_semantic()
            files = [*MASK_FOLDERS, "--classes", "background", *NAMES]
        else:
            scenes.write_instances(quirks.edit_all("categories", lambda _, i: dict(name=NAMES[i])))
            files = COCO_FILES
        flags = ["--device", "cpu", "--no-pretrained", "-o", "mine.py"]
        assert main(["init", kind, *files, *flags]) == 0
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))
        options = BRIEFLY | ({} if kind == "semantic" else FEW_OBJECTS)
        runner = mmscformer.train(folder / "mine.py", cfg_options=options)
    return kind, mmscformer.load_config(runner.config_copy), runner.checkpoint_hook.last_ckpt


def test_names_stay_text_from_the_export_to_the_checkpoint(trained):
    kind, cfg, checkpoint = trained
    assert cfg.classes[-3:] == saved(checkpoint)["meta"]["classes"][-3:] == NAMES
    model_types = dict(instance="MaskRCNN", boxes="FasterRCNN", semantic="EncoderDecoder")
    assert cfg.model.type == model_types[kind]
    text = Path(cfg.data_root, "mine.py").read_text()
    assert "site-packages" not in text
    assert len(text.splitlines()) < 130


def test_predict_and_test_read_the_checkpoint_once(trained, files_read):
    _, cfg, checkpoint = trained
    mmscformer.Predictor(cfg, checkpoint)
    mmscformer.test(cfg, checkpoint)
    assert files_read == [Path(checkpoint).name] * 2


def test_predictions_equal_the_toolboxs_own(trained):
    kind, cfg, checkpoint = trained
    predictor = mmscformer.Predictor(cfg, checkpoint, score_threshold=0)
    with DefaultScope.overwrite_default_scope(cfg.default_scope), torch.no_grad():
        sample = DATASETS.build(cfg.test_dataloader.dataset)[0]
        (stock,) = predictor.model.test_step(pseudo_collate([sample]))
    ours = predictor(stock.img_path)
    assert ours.objects == predictor(np.asarray(Image.open(stock.img_path))).objects
    if kind == "semantic":
        assert np.array_equal(ours.labels, stock.pred_sem_seg.data[0])
        return
    found = stock.pred_instances
    assert len(ours.objects) == len(found) == 6
    boxes = torch.tensor([obj["bbox"] for obj in ours.objects])
    torch.testing.assert_close(boxes[:, :2] + boxes[:, 2:], found.bboxes[:, 2:], atol=0.02, rtol=0)
    if kind == "instance":
        masks = [mask_utils.decode(obj["segmentation"]) for obj in ours.objects]
        assert np.array_equal(masks, found.masks)
        assert np.array_equal(ours.labels > 0, found.masks.any(0))


def test_predict_mirrors_its_inputs_and_continues_after_a_bad_one(trained, capsys):
    kind, cfg, checkpoint = trained
    Path("new/deep").mkdir(parents=True)
    scenes.scene(0).save("new/a.PNG")
    scenes.scene(1).save("new/a.jpg")
    scenes.save_with_orientation(
        scenes.scene(0).transpose(Image.Transpose.ROTATE_90), "new/deep/b.png"
    )
    Path("new/bad.jpg").write_text("no image")
    Path("new/phone.HEIC").write_bytes(bytes(99))
    flags = ["--out-dir", "new/out", "--score-threshold", "0"]
    command = ["predict", cfg.filename, checkpoint, "new", *flags]
    for _ in range(2):  # The second run must not take the first one's outputs for inputs.
        assert main(command) == 1
        errors = capsys.readouterr().err
        assert "bad.jpg" in errors
        assert "phone.HEIC" in errors
    stems = ["a.PNG", "a.jpg", "deep/b"]
    expected = {"predictions.json", *(f"overlays/{stem}.jpg" for stem in stems)}
    expected |= set() if kind == "boxes" else {f"labels/{stem}.png" for stem in stems}
    (previous_run,) = Path("new/out").glob("before_*")
    expected |= {f"{previous_run.name}/{name}" for name in expected}
    assert {
        os.path.relpath(path, "new/out") for path in Path("new/out").rglob("[!.]*.*")
    } == expected

    coco = COCO("new/out/predictions.json")
    assert [(i["file_name"], i["width"]) for i in coco.imgs.values()] == [
        ("a.PNG", 80),
        ("a.jpg", 56),
        ("deep/b.png", 80),
    ]
    plain, rotated = (
        [{**ann, "id": 0, "image_id": 0} for ann in coco.imgToAnns[i]] for i in (1, 3)
    )
    assert plain
    assert plain == rotated
    assert all(ann["category_name"] == cfg.classes[ann["category_id"]] for ann in plain)
    if kind == "semantic":
        labels = np.asarray(Image.open("new/out/labels/a.PNG.png"))
        assert all(
            np.array_equal(coco.annToMask(ann), labels == ann["category_id"])
            for ann in coco.imgToAnns[1]
        )


def test_a_stopped_predict_keeps_its_results_and_says_that_they_are_unfinished(
    trained, monkeypatch
):
    _, cfg, checkpoint = trained
    call, on_disk = mmscformer.Predictor.__call__, []

    def stopped_at_the_second(self, path):
        if path.stem == "scene_2":  # What a kill -9 would leave now.
            on_disk.extend(
                path.read_text().splitlines() for path in Path("out").glob("predictions*")
            )
            signal.raise_signal(signal.SIGTERM)
        return call(self, path)

    monkeypatch.setattr(mmscformer.Predictor, "__call__", stopped_at_the_second)
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with pytest.raises(SystemExit, match="terminated"):
        mmscformer.predict(cfg, checkpoint, Path(cfg.data_root, "images"), "out")
    signal.signal(signal.SIGTERM, previous)
    ((_, line),) = on_disk
    coco = json.loads(Path("out/predictions.json").read_text())
    assert json.loads(line)["image"] == coco["images"][0]
    assert len(coco["images"]) == 2
    assert coco["info"]["unfinished"]
    assert coco["info"]["pictures_left"] == 1


def test_threads_share_a_predictor(trained):
    _, cfg, checkpoint = trained
    predictor = mmscformer.Predictor(cfg, checkpoint, score_threshold=0)
    limit = Image.MAX_IMAGE_PIXELS
    paths = sorted(Path(cfg.data_root, "images").iterdir())
    with ThreadPoolExecutor(4) as pool:
        together = [prediction.objects for prediction in pool.map(predictor, paths * 4)]
    assert together == [predictor(path).objects for path in paths] * 4
    assert limit == Image.MAX_IMAGE_PIXELS


def test_pillows_limit_comes_back_when_readers_leave_out_of_order(monkeypatch):
    scenes.scene(0).save("a.png")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10**7)
    readers = [open_image("a.png") for _ in range(2)]
    for reader in readers:
        reader.__enter__()
    for reader in readers:
        reader.__exit__(None, None, None)
    assert Image.MAX_IMAGE_PIXELS == 10**7


def test_the_threshold_can_go_below_the_configs_own(trained):
    kind, cfg, checkpoint = trained
    options = {} if kind == "semantic" else {"model.test_cfg.rcnn.score_thr": 0.99}
    predictor = mmscformer.Predictor(cfg, checkpoint, score_threshold=0.01, cfg_options=options)
    assert predictor(np.asarray(scenes.scene(0))).objects


def test_predict_never_writes_over_a_data_folders_labels():
    scenes.write_semantic()
    Path("masks").rename("labels")
    with pytest.raises(ConfigError, match="could overwrite"):
        mmscformer.predict("any.py", "any.pth", "images", ".")
    Path("predictions.json").write_text("[]")  # Another tool's.
    with pytest.raises(ConfigError, match="could overwrite"):
        mmscformer.predict("any.py", "any.pth", "images", ".")


def test_init_prints_the_next_command_and_overwrites_nothing(capsys):
    scenes.write_instances(quirks.SAME_AS_CLEAN["no_area"])
    command = ["init", "instance", *COCO_FILES, "-o", "it's mine.py", "--no-pretrained"]
    assert main(command) == 0
    output = capsys.readouterr().out
    assert shlex.split(output.splitlines()[-1]) == ["mmscformer", "train", "it's mine.py"]
    suggested = next(shlex.split(line) for line in output.splitlines() if "warm-start" in line)
    assert suggested[-4:] == ["--images", "it's mine.py", "-o", "it's mine_start.pth"]
    assert output.count("without an area") == 1
    assert "2 training and 1 validation" in output
    assert main(command) == 1
    assert "--force" in capsys.readouterr().err
    assert main([*command, "--force"]) == 0


def test_init_reports_both_files_and_writes_the_options_that_fix_them():
    def init(**files):
        data = mmscformer.DetectionData(**files)
        mmscformer.init_config("mine.py", data, pretrained=False, timing=False)

    scenes.write_instances(quirks.boxes_from_centre)
    scenes.write_instances(quirks.all_iscrowd, quirks.reordered, name="val.json")
    files = dict(train_ann="labels.json", train_images="images", val_ann="val.json")
    with pytest.raises(
        DataError, match=r"(?s)labels\.json.*--boxes-from-masks.*val\.json.*--crowd-as"
    ):
        init(**files)
    with pytest.raises(DataError, match="--val-images"):
        init(**files, boxes_from_masks=True, crowd_as_objects=True)
    assert not Path("mine.py").exists()
    scenes.draw_negatives("others")
    files["val_images"] = "others"
    init(**files, boxes_from_masks=True, crowd_as_objects=True)
    report = mmscformer.check_data("mine.py")
    assert not report.errors
    assert report.surveys["val"].counts == {
        "images": [3, 3, 2],
        "objects": [3, 4, 2],
        "crowd regions": [0, 0, 0],
    }
    assert Image.open(report.sheet).width > 1000


def test_init_suits_the_objects():
    def plan(size, boxes, device):
        Path("images").mkdir(exist_ok=True)
        images = [dict(id=i, file_name=f"{i}.png") for i in range(2)]
        for image in images:
            Image.new("L", size, image["id"]).save(f"images/{image['file_name']}")
        annotations = [dict(image_id=i, category_id=1, bbox=box) for i in range(2) for box in boxes]
        coco = dict(images=images, annotations=annotations, categories=[dict(id=1, name="a")])
        Path("labels.json").write_text(json.dumps(coco))
        flags = ["--device", device, "-o", "mine.py", "--force"]
        assert main(["init", "boxes", *COCO_FILES, *flags]) == 0
        return Config.fromfile("mine.py")

    photos = plan((4000, 3000), [[0, 0, 900, 900]], "cuda")
    assert photos.scale == (1333, 1000)
    assert photos.model.rpn_head.anchor_generator.scales[0] == 8
    assert photos.model.neck.out_channels == 256
    assert photos.model.test_cfg.rcnn.max_per_img == 100
    poles = plan((600, 600), [[i, 0, 12, 96] for i in range(300)], "cpu")
    assert poles.model.rpn_head.anchor_generator.ratios[-1] == 8
    assert poles.model.test_cfg.rpn.max_per_img > poles.model.test_cfg.rcnn.max_per_img > 300


@pytest.mark.parametrize(
    ("convert", "flags", "classes", "values"),
    [
        (lambda m: (m > 0) * np.uint8(255), [], ["background", "foreground"], [0, 255]),
        (lambda m: m, [], [f"class_{i}" for i in range(4)], None),
        (lambda m: m * 50, [], [f"class_{50 * i}" for i in range(4)], [0, 50, 100, 150]),
        (lambda m: m, ["--reduce-zero-label"], ["class_1", "class_2", "class_3"], None),
        (
            lambda m: np.array(scenes.PALETTE, np.uint8)[m],
            ["--palette", *(",".join(map(str, colour)) for colour in scenes.PALETTE)],
            [f"class_{i}" for i in range(4)],
            None,
        ),
    ],
)
def test_init_finds_the_classes_in_masks(convert, flags, classes, values):
    scenes.write_semantic(lambda labels: Image.fromarray(convert(labels)))
    assert main(["init", "semantic", *MASK_FOLDERS, *flags, "-o", "mine.py"]) == 0
    cfg = mmscformer.load_config("mine.py")
    assert cfg.classes == classes
    assert cfg.model.decode_head.num_classes == len(classes)
    assert cfg.val_dataloader.dataset.get("values") == values
    assert not mmscformer.check_data(cfg).errors


def test_check_data_lists_everything_and_train_refuses_before_its_first_step(capsys):
    scenes.write_instances()
    scenes.write_instances(name="val.json")
    scenes.draw_negatives("others")
    val_files = ["--val-ann", "val.json", "--val-images", "others"]
    assert main(["init", "instance", *COCO_FILES, *val_files, "-o", "mine.py"]) == 0
    assert main(["check-data", "mine.py"]) == 0
    faults = [quirks.REFUSED[name][0] for name in ("missing_image", "size_mismatch")]
    scenes.write_instances(*faults, name="val.json")
    shutil.copy("images/double.jpg", "others")
    wrong_head = ["--cfg-options", "model.roi_head.mask_head.num_classes=80"]
    capsys.readouterr()
    assert main(["check-data", "mine.py", *wrong_head]) == 1
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("scene_9.jpg", "double.jpg", "num_classes is 80", "3 errors")
    )
    with pytest.raises(DataError, match=r"val\.json.*scene_9\.jpg"):
        mmscformer.train("mine.py")
    assert main(["train", "mine.py", *wrong_head]) == 1
    assert "num_classes is 80" in capsys.readouterr().err
    assert not list(Path().rglob("*.pth"))
