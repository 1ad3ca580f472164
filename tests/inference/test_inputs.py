"""What predict takes: files, arrays, tensors, videos, and an annotation file's ids."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO

import mmscformer
from mmscformer.backbones.registered import ARCH_NAMES
from mmscformer.backbones.scformer import SCFORMER_VARIANTS
from mmscformer.cli import arguments
from mmscformer.errors import DataError

from ..user_data.scenes import save_with_orientation
from .models import assert_alike, photo, save_model, small_config

IMAGE = photo(90, 70)


@pytest.fixture(scope="module")
def model(tmp_path_factory, shapes):
    return str(save_model(small_config("det", shapes), tmp_path_factory.mktemp("model") / "m.pth"))


def test_every_form_of_an_image_gives_the_same_result(model):
    predictor = mmscformer.Predictor(model)
    tensor = torch.tensor(IMAGE).permute(2, 0, 1)
    save_with_orientation(Image.fromarray(np.rot90(IMAGE)), "turned.png")
    forms = [
        Image.fromarray(IMAGE).convert("RGBA"),
        tensor,
        tensor / 255,
        Image.open("turned.png"),
    ]
    expected = predictor(IMAGE).objects
    assert expected
    predictions = predictor([*forms, "turned.png"])
    assert [prediction.objects for prediction in predictions] == [expected] * 5
    assert len(predictor(torch.stack([tensor] * 2))) == 2
    assert predictor([]) == []
    for wrong, message in (
        (tensor.float(), "from 0 to 1"),
        (tensor.permute(1, 2, 0), "3, H, W"),
        (b"", "bytes"),
    ):
        with pytest.raises(DataError, match=message):
            predictor(wrong)


@pytest.mark.parametrize("task", ["det", "seg", "cls"])
def test_batches_change_nothing(task, shapes):
    predictor = mmscformer.Predictor(save_model(small_config(task, shapes)), batch_size=4)
    images = [photo(90, 70, 1), photo(50, 120, 2), photo(90, 70, 3), photo(90, 70, 4), IMAGE]
    sizes = []
    predictor.model.backbone.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    batched = predictor(images)
    assert sizes == ([4, 1] if task == "cls" else [3, 1, 1])
    for image, prediction in zip(images, batched, strict=True):
        assert_alike(prediction, predictor(image))


def test_a_bad_file_does_not_fail_its_batch(model):
    for name in "abc":
        Image.fromarray(IMAGE).save(f"{name}.png")
    Path("b.png").write_text("no image")
    run = mmscformer.predict(model, "*.png", "out", batch_size=3)
    assert [image["file_name"] for image in run.coco["images"]] == ["a.png", "c.png"]
    assert len(run.failures) == 1


def test_pycocotools_takes_results_with_the_files_own_ids(model):
    for folder in "ab":
        Path("images", folder).mkdir(parents=True)
        Image.fromarray(IMAGE).save(f"images/{folder}/x.png")
    ground_truth = dict(
        info={},
        images=[dict(id=0, file_name="old\\b\\X.png"), dict(id=104, file_name="a/x.png")],
        categories=[dict(id=i, name=n) for i, n in ((7, "triangle"), (3, "circle"), (9, "square"))],
        annotations=[],
    )
    Path("ground_truth.json").write_text(json.dumps(ground_truth))
    run = mmscformer.predict(
        model, "images", "out", ids_from="ground_truth.json", score_threshold=0
    )
    assert {image["file_name"]: image["id"] for image in run.coco["images"]} == {
        "a/x.png": 104,
        "b/x.png": 0,
    }
    coco = COCO("ground_truth.json")
    results = coco.loadRes("out/coco_results.json").anns.values()
    assert len(results) == len(run.coco["annotations"]) > 10
    for result in results:
        assert coco.cats[result["category_id"]]["name"] == result["category_name"]
    Image.fromarray(IMAGE).save("images/y.png")
    with pytest.raises(DataError, match=r"no entry for .*y\.png"):
        mmscformer.predict(model, "images", "out", ids_from="ground_truth.json")


def test_the_command_lines_variants_are_the_backbones():
    assert tuple(SCFORMER_VARIANTS) == arguments.SCFORMER_NAMES
    assert ARCH_NAMES == arguments.ARCH_NAMES
