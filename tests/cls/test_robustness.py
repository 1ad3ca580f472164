import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from mmscformer import score_robustness
from mmscformer.cli import main
from mmscformer.errors import ConfigError, DataError
from mmscformer.experiments.robustness import (
    ALEXNET_ERRORS,
    SEVERITIES,
    fgsm,
    output_wnids,
    pgd,
    wnids,
)

from ..helpers import run

CROP = transforms.Compose(
    [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
)


def copy_some_classes(shared_data, target, count):
    for folder in sorted((shared_data / "imagenet_200").glob("n*"))[:: 200 // count]:
        shutil.copytree(folder, Path(target, folder.name), copy_function=shutil.copyfile)
    return sorted(Path(target).glob("*/*"))


def test_the_lists_of_classes(shared_data):
    labels = {wnid: label for label, wnid in enumerate(wnids())}
    a, r = ([labels[wnid] for wnid in wnids(f"imagenet_{name}")] for name in "ar")
    assert (a[:3], sum(a), r[:3], sum(r)) == ([6, 11, 13], 102_178, [1, 2, 4], 86_135)
    assert wnids("imagenet_a") == sorted(p.name for p in shared_data.glob("imagenet_200/n*"))


def test_masking_against_a_direct_computation(resnet18, shared_data):
    import timm

    paths = copy_some_classes(shared_data, "a", 25)
    for path in paths:  # Blur them, so that the model makes errors that masking can fix.
        Image.open(path).convert("RGB").resize((48, 48)).save(path, "PNG")
    prepare = transforms.Compose(
        [
            CROP,
            transforms.ToTensor(),
            transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    with torch.no_grad():
        model = timm.create_model(resnet18, pretrained=True).eval()
        logits = model(torch.stack([prepare(Image.open(path)) for path in paths]))
    everything, subset = wnids(), {p.name for p in shared_data.glob("imagenet_200/n*")}
    ranked = [[everything[i] for i in row] for row in logits.argsort(1, descending=True).tolist()]
    pairs = list(zip(paths, ranked, strict=True))
    plain = sum(path.parent.name == row[0] for path, row in pairs)
    masked = sum(path.parent.name == next(w for w in row if w in subset) for path, row in pairs)
    scores = score_robustness(f"timm/{resnet18}", imagenet_a="a", imagenet_sketch="a").scores
    assert 0 < plain < masked
    assert (scores["imagenet_a"]["value"], scores["imagenet_sketch"]["value"]) == (
        4 * masked,
        4 * plain,
    )
    assert not scores["imagenet_a"]["complete"]
    with pytest.raises(DataError, match=r"As ImageNet-R.*not among the classes"):
        score_robustness(resnet18, imagenet_r="a")


def test_accuracy_falls_under_attack(resnet18, shared_data, capsys):
    copy_some_classes(shared_data, "val", 4)
    assert main(["robustness", resnet18, "--attack", "val"]) == 0
    scores = json.loads(Path("robustness.json").read_text())["scores"]
    assert scores["clean"]["value"] > scores["fgsm"]["value"] >= scores["pgd"]["value"]
    assert main(["robustness", resnet18, "--imagenet-a", "val"]) == 0
    assert {"pgd", "imagenet_a"} < set(json.loads(Path("robustness.json").read_text())["scores"])
    assert "PGD" in capsys.readouterr().out
    Path("robustness.json").write_text(json.dumps(dict(model="other", weights="0", run=None)))
    assert main(["robustness", resnet18, "--imagenet-a", "val"]) == 1


def test_attacks_on_a_linear_model_go_to_the_corner_of_the_ball_and_stay_in_range():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2))
    images, labels = torch.randint(0, 4, (6, 3, 4, 4)) / 3, torch.tensor([0, 1] * 3)
    toward_1 = (model[1].weight[1] - model[1].weight[0]).sign().view(3, 4, 4)
    direction = toward_1 * (1 - 2 * labels).view(-1, 1, 1, 1)
    worst = (images + direction / 255).clamp(0, 1)
    torch.testing.assert_close(fgsm(model, images, labels), worst)
    torch.testing.assert_close(pgd(model, images, labels, torch.Generator()), worst)

    nn.init.zeros_(model[1].weight)  # With no gradient, only the random start is left.
    noise = (pgd(model, images, labels, torch.Generator()) - images) * 255
    assert 0.9 < noise.max() <= 1.001
    assert -1.001 <= noise.min() < -0.9


def test_imagenet_c_is_mce_only_when_whole(monkeypatch):
    import timm

    always_tench = timm.create_model("test_resnet")
    nn.init.zeros_(always_tench.fc.weight)
    always_tench.fc.bias.data[0] = 9
    torch.save(always_tench.state_dict(), "tench.pth")
    tench, goldfish = wnids()[:2]
    for name in [*ALEXNET_ERRORS, "speckle_noise"]:
        for severity in SEVERITIES:
            is_wrong = name == "speckle_noise" or (name == "fog" and severity in "45")
            parent = Path("c/noise" if "noise" in name else "c")
            folder = parent / name / severity / (goldfish if is_wrong else tench)
            folder.mkdir(parents=True)
            Image.new("RGB", (224, 224)).save(folder / "0.JPEG")

    def score():
        return score_robustness("test_resnet=tench.pth", imagenet_c="c")

    text = str(score())
    assert "mCE" not in text
    assert "partial" in text
    monkeypatch.setattr("mmscformer.experiments.robustness.VALIDATION_IMAGES", 1)
    whole = score().scores["imagenet_c"]
    assert (whole["metric"], whole["value"]) == ("mCE", pytest.approx(40 / 0.819324 / 15))
    shutil.rmtree("c/snow/3")
    assert score().scores["imagenet_c"]["metric"] == "partial CE"
    Image.new("RGB", (64, 64)).save(f"c/noise/gaussian_noise/1/{tench}/0.JPEG")
    with pytest.raises(DataError, match="is 64x64"):
        score()


@pytest.mark.process
def test_workers_do_not_run_the_callers_script_again(resnet18, shared_data):
    copy_some_classes(shared_data, "a", 2)
    call = f"mmscformer.score_robustness({resnet18!r}, imagenet_a='a', workers=1)"
    Path("script.py").write_text(f"import mmscformer\nprint('started')\n{call}\n")
    assert run(sys.executable, "script.py").split().count("started") == 1


def test_mistakes():
    with pytest.raises(ConfigError, match="one or more of"):
        score_robustness("resnet18")
    with pytest.raises(ConfigError, match="needs its CHECKPOINT"):
        score_robustness("scformer_m_300e_in1k", attack="val")
    with pytest.raises(ConfigError, match="classes are not those"):
        output_wnids([f"product {number}" for number in range(1000)], 1000)
