import csv
import io
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import mmscformer
import mmscformer.timm_models
from mmscformer.checkpoint import starter
from mmscformer.checkpoint.load_timm import Normalised
from mmscformer.checkpoint.writing import save_backbone
from mmscformer.errors import CheckpointError
from mmscformer.optim import cpu_has_bfloat16

from ..helpers import TINY_ARCH, VARIANTS, assert_same_tensors, config, relative_error, saved

STARTER = dict(type="Pretrained", checkpoint="starter")


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It went online."))


def test_an_init_cfg_and_timm_load_them_and_nothing_else_does(dummy_starter):
    backbone = mmscformer.SCFormer("xxs", init_cfg=STARTER)
    backbone.init_weights()
    assert_same_tensors(backbone.state_dict(), dummy_starter)
    features = timm.create_model("scformer_xxs", pretrained=True, features_only=True)
    loaded = features.model.backbone.state_dict()
    assert_same_tensors(loaded, {key: dummy_starter[key] for key in loaded})
    plain = mmscformer.SCFormer("xxs")
    plain.init_weights()
    assert not plain.has_loaded_weights


def test_the_flag_loads_them_and_the_record_says_so(dummy_starter, shapes):
    options = {"train_cfg.max_iters": 1, "model.backbone.frozen_stages": 4}
    cfg = config("examples/fpn_shapes", options | {"train_dataloader.batch_size": 1}, shapes)
    runner = mmscformer.train(cfg, pretrained="starter")
    assert_same_tensors(runner.model.backbone.state_dict(), dummy_starter)
    assert runner.run_record["initial_weights"]["source"] == "starter"


@pytest.mark.parametrize(
    ("family", "arch", "remedy"),
    [
        ("SCFormer", "m", "warm-start --arch m "),
        ("IFormer", "s", "warm-start --arch iformer_s "),
        ("SCFormer", dict(base="xxs", num_heads=(1, 1, 1, 1)), r"mmscformer\.warm_start"),
    ],
)
def test_a_variant_without_them_is_told_how_to_make_some(dummy_starter, family, arch, remedy):
    with pytest.raises(CheckpointError, match=f"(?s)These have some: scformer_xxs.*{remedy}"):
        getattr(mmscformer, family)(arch, out_indices=0, init_cfg=STARTER).init_weights()


def test_a_users_own_file_of_that_name_comes_first():
    own = mmscformer.SCFormer(TINY_ARCH)
    torch.save(own.state_dict(), "starter")
    backbone = mmscformer.SCFormer(TINY_ARCH, init_cfg=STARTER)
    backbone.init_weights()
    assert_same_tensors(backbone.state_dict(), own.state_dict())


def test_weights_beyond_float16_are_not_stored_in_it():
    backbone = mmscformer.SCFormer(TINY_ARCH)
    backbone.out_norms["3"].running_var.fill_(1e5)
    with pytest.raises(CheckpointError, match=r"cannot hold out_norms\.3\.running_var"):
        save_backbone(backbone, Path("w.pth"), float16=True)


SHIPPED = sorted(starter.FOLDER.glob("*.pth"))


def test_the_shipped_files_fit_into_a_wheel_and_name_no_path():
    assert {path.stem for path in SHIPPED} == {f"scformer_{arch}" for arch in VARIANTS}
    files = list(starter.FOLDER.rglob("*.pth"))
    assert sum(path.stat().st_size for path in files) < 99e6  # PyPI's limit is 100 MB.
    for path in files:
        assert "/" not in str(saved(path)["meta"])


@pytest.mark.parametrize("name", [path.stem for path in SHIPPED])
def test_the_shipped_weights_tell_cifar_10s_classes_apart(shared_data, name):
    """Classify by the nearest class mean of 20 images per class. Chance is 10%."""
    by_class = {}
    with tarfile.open(shared_data / "cifar10.tar.gz") as archive:
        for member in archive:
            if not member.isfile():
                continue
            images = by_class.setdefault(Path(member.name).parent.name, [])
            if len(images) < 40:
                file = io.BytesIO(archive.extractfile(member).read())
                images.append(np.array(Image.open(file).resize((64, 64))))
    pixels = torch.from_numpy(np.array(list(by_class.values()))).flatten(0, 1).movedim(3, 1) / 255
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    with torch.no_grad():
        features = Normalised.from_timm(model)(pixels)
    features = ((features - features.mean(0)) / features.std(0)).view(10, 40, -1)
    predictions = (features[:, 20:] @ features[:, :20].mean(1).T).argmax(2)
    assert (predictions == torch.arange(10)[:, None]).float().mean() > 0.4


@pytest.mark.parametrize(
    ("name", "count", "min_accuracy"),
    [
        ("scformer_l", 24, 0.7),
        ("scformer_ml", 100, 0.5),
        ("scformer_m", 100, 0.55),
        ("scformer_s", 100, 0.6),
        ("scformer_xs", 100, 0.5),
        ("scformer_xxs", 100, 0.35),
    ],
)
@torch.no_grad()
def test_the_shipped_classifiers_name_imagenets_classes(shared_data, name, count, min_accuracy):
    folder = shared_data / "imagenet_classes"
    with (folder / "labels.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))[:count]
    images = [np.array(Image.open(folder / "images" / row["image"])) for row in rows]
    pixels = torch.from_numpy(np.array(images)).movedim(3, 1) / 255
    model = Normalised.from_timm(timm.create_model(name, pretrained=True).eval())
    with torch.autocast("cpu", enabled=cpu_has_bfloat16()):
        predictions = model(pixels).argmax(1)
    labels = torch.tensor([int(row["class_index"]) for row in rows])
    assert (predictions == labels).float().mean() > min_accuracy


@pytest.mark.skipif(torch.__version__ < "2.2", reason="it has no float16 convs on the CPU")
@pytest.mark.parametrize("arch", VARIANTS)
@torch.no_grad()
def test_the_shipped_weights_give_the_same_features_in_float16(shared_data, arch):
    photo = Image.open(min((shared_data / "imagenet_classes/images").iterdir())).resize((96, 96))
    image = torch.from_numpy(np.array(photo)).movedim(2, 0)[None] / 58 - 2
    backbone = mmscformer.SCFormer(arch, pretrained=True).eval()
    expected = backbone(image)
    feature_maps = [feature_map.float() for feature_map in backbone.half()(image.half())]
    assert relative_error(feature_maps, expected) < 0.05
