"""The `init classes` command."""

import unicodedata
from collections import Counter
from pathlib import Path

import pytest
import torch
from PIL import Image

import mmscformer
from mmscformer.cli import main
from mmscformer.cls import ConcatenatedPooling
from mmscformer.errors import DataError

from ..user_data.test_planning import init, save_model
from ..user_data.test_silent_faults import built

COLOURS = {"crème": (240, 230, 200), "red": (200, 20, 20), "teal": (0, 120, 120)}


def write_folders(root, count, form="NFC", first=0):
    for name, (red, *others) in COLOURS.items():
        folder = Path(root, unicodedata.normalize(form, name))
        folder.mkdir(parents=True)
        for number in range(first, first + count):
            Image.new("RGB", (60, 30), (red + number, *others)).save(folder / f"{number}.png")


def labels_in(cfg, split):
    return Counter(built(cfg, split).get_gt_labels().tolist())


def test_the_holdout_is_stratified_by_class():
    write_folders("set/unpacked", 10)
    cfg, choices = init(mmscformer.ClassificationData(data="set"))
    assert labels_in(cfg, "train") == {0: 8, 1: 8, 2: 8}
    assert labels_in(cfg, "val") == {0: 2, 1: 2, 2: 2}
    assert cfg.classes == list(COLOURS)
    assert "24 training and 6 validation" in choices
    assert {built(cfg, s)[0]["inputs"].shape for s in ("train", "val")} == {(3, 64, 128)}


def test_from_folders_to_a_model_that_tells_them_apart(capsys):
    write_folders("set/Train", 4, "NFD")
    write_folders("set/test", 2, first=4)
    flags = "--data set -o a.py --size 64 --epochs 5 --no-timing"
    assert main(f"init classes {flags}".split()) == 0
    assert "test split" in capsys.readouterr().out
    score, best = mmscformer.train("a.py").checkpoint_hook.best["accuracy/top1"]
    found = mmscformer.Predictor("a.py", best)("set/test/crème/4.png").objects[0]
    assert (score, found["category_name"]) == (100, "crème")
    assert Path("work_dirs/a/report.html").is_file()
    alone = mmscformer.Predictor(best)("set/test/crème/4.png").objects[0]
    assert alone == found


def test_pooled_feature_maps_are_concatenated_in_order():
    fine = torch.tensor([[[[1.0, 2.0], [3.0, 6.0]], [[0.0, 0.0], [0.0, 4.0]]]])
    (pooled,) = ConcatenatedPooling()([fine, torch.full((1, 1, 1, 1), 7.0)])
    assert pooled.tolist() == [[3.0, 1.0, 7.0]]


@pytest.mark.parametrize("flag", ["from_checkpoint", "heads_from"])
@pytest.mark.parametrize(("pretrained", "width"), [(True, 120 + 192), (False, 192)])
def test_a_later_run_keeps_the_head_whether_it_reads_one_stage_or_two(flag, pretrained, width):
    write_folders("set", 5)
    data = mmscformer.ClassificationData(data="set")
    first, _ = init(data, arch="xxs", pretrained=pretrained)
    head = save_model(first, "first.pth")["head.fc.weight"]
    assert head.shape == (3, width)
    later, _ = init(data, arch="xxs", **{flag: "first.pth"})
    later.optim_wrapper.optimizer.lr = 0.0
    later.train_cfg.max_iters = 3
    later.report = False
    assert torch.equal(mmscformer.train(later, work_dir="later").model.head.fc.weight, head)


def test_mistakes_are_named():
    write_folders("set/train", 2)
    write_folders("set/val", 2)
    Path("set/val/red").rename("set/val/Red")
    Path("set/train/teal/0.png").write_bytes(b"")
    with pytest.raises(DataError, match=r"(?s)teal/0\.png.*'Red'"):
        init(mmscformer.ClassificationData(data="set"))
    with pytest.raises(DataError, match="no class folders"):
        init(mmscformer.ClassificationData(data="set/train/red"))
