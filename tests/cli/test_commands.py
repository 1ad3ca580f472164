import sys
from pathlib import Path

import pytest

from mmscformer import extras
from mmscformer.cli import main
from mmscformer.errors import MissingDependencyError

from ..helpers import tiny_config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            "train maskrcnn_scformer_l_1x_cocoo",
            "nearest bundled one is maskrcnn_scformer_l_1x_coco",
        ),
        ("train configs/fpn_scformer_s_40k_ade20k.py", "The data is missing"),
        ("train broken.py", "broken.py, line 2: NameError"),
        ("train empty.py", "needs model, train_dataloader"),
        ("train tiny.py --cfg-options lr", "takes KEY=VALUE"),
        ("train tiny.py --cfg-options model.backbone.arch=xl", "no arch 'xl'"),
        ("train tiny.py --cfg-options model.backbone.type=SCFormr", "SCFormr"),
        ("train tiny.py --launcher pytorch", "RANK is not set"),
        ("train tiny.py --pretrained nowhere.pth", "no checkpoint at"),
        ("train tiny.py --auto-scale-lr", "base_batch_size"),
        ("train tiny.py --work-dir tiny.py/below", "Not a directory"),
        ("test tiny.py nowhere.pth", "no checkpoint at"),
        ("test tiny.py tiny.py", "tiny.py is not a checkpoint"),
        ("test tiny.py tiny.py --out tiny.py", "--out takes a file for the metrics"),
    ],
)
def test_a_mistake_gives_one_message(shapes, capsys, arguments, message):
    tiny_config("seg", shapes).dump("tiny.py")
    Path("broken.py").write_text("a = 1\nb = c\n")
    Path("empty.py").touch()
    assert main(arguments.split()) == 1
    error = capsys.readouterr().err
    assert error.startswith("error: ") and message in error


def test_env(capsys):
    assert main(["env"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["mmdet"] == "3.3.0"
    assert lines["ops"].startswith("fallback" if "lite" in lines["mmcv"] else "compiled")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(MissingDependencyError, match=r'pip install "\.\[hub\]"'):
        extras.require("safetensors")
    with pytest.raises(ModuleNotFoundError):
        extras.require("not_one_of_ours")


def test_opencv_without_libgl_gets_the_remedy(monkeypatch, tmp_path):
    Path("desktop_cv.py").write_text("raise ImportError('libGL.so.1: cannot open shared object')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(MissingDependencyError, match="opencv-python-headless"):
        extras.require("desktop_cv")
